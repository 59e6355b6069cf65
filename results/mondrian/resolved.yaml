dataset:
  name: letter
  test_share: 0.25
  path:
  generate:
  target:
  task:
  ignore:
  header:
  skip_lines:
  separator:
  decimal:
  date_order:
  types:
  seed: 0
  layout: rows
forest:
  trees: 50
  seed: 0
  max_depth:
  max_features: sqrt
  min_samples_leaf: 1
  candidates: varying
machine:
  memory: 1073741824
  name:
  os_memory: 0
  n_over_m:
  cores: 1
  device:
    name: sata-ssd
    read_latency_us: 69.7
    write_latency_us: 20.3
    read_mb_per_s: 560.0
    write_mb_per_s: 530.0
    channels: 8
    rpm: 0.0
    track_seek_ms: 0.0
    stroke_seek_ms: 0.0
    capacity_gb: 1000.0
    source: Samsung 870 EVO, the maker's figures as given in KitGuru's review
  cpu:
    step_ns: 0.5
    lookup_ns: 3.0
    divide_ns: 2.0
    copied_byte_ns: 0.1
    python_call_ns: 10000.0
    system_call_ns: 500.0
    minor_fault_ns: 1000.0
    write_fault_ns: 2000.0
    request_ns: 5000.0
    folio_ns: 1000.0
    buffer_page_ns: 500.0
    slowdown: 1.0
  page_size: 4096
  block_size: 4096
  policy: linux
  prefetch: off
  prefetcher: linux
  readahead: 131072
  backing: mapped
  cgroup_version: 2
  dirty_percent: 20
  kernel_bytes_per_page: 17
  random_hides_use: false
  refresh_statistics: true
mondrian:
  online: true
  lifetime:
  min_samples_split:
figure:
  name: time
  x: rows
  x_label: training rows
  panels:
  - y: accuracy
  - x: total_time_s
    y: accuracy
boosting:
  max_depth: 6
  max_leaves: 0
  grow_policy: depthwise
  learning_rate: 0.3
  gamma: 0.0
  min_child_weight: 1.0
  max_delta_step: 0.0
  reg_lambda: 1.0
  reg_alpha: 0.0
  subsample: 1.0
  colsample_bytree: 1.0
  colsample_bylevel: 1.0
  colsample_bynode: 1.0
  tree_method: hist
  max_bin: 256
  base_score:
  scale_pos_weight: 1.0
  early_stopping_rounds:
  validation_fraction: 0.1
  block_rows:
scoring:
  engine:
  layout: breadth-first
  rows: 1000
  request_rows: 1
builder: streaming
options: {}
mode: simulated
record:
  wastes: false
  miss_curve: false
  trace:
repeats: 1
timeout:
sweep:
  model:
  - mondrian
  - extra-trees
  - forest
  dataset.rows:
  - 1500
  - 3000
  - 4500
  - 6000
  - 7500
  - 9000
  - 10500
  - 12000
  - 13500
  - 15000
