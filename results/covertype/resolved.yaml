dataset:
  name: covertype
  rows: 100000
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
  test_share: 0.2
  seed: 0
  layout: rows
forest:
  trees: 5
  seed: 7
  max_depth:
  max_features: sqrt
  min_samples_leaf: 1
  candidates: varying
machine:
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
  block_size: 4096
  prefetch: off
  name:
  memory:
  os_memory: 0
  cores: 1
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
  policy: linux
  prefetcher: linux
  readahead: 131072
  backing: mapped
  cgroup_version: 2
  dirty_percent: 20
  kernel_bytes_per_page: 17
  random_hides_use: false
  refresh_statistics: true
mode: simulated
figure:
  panels:
  - y: time_s
    floor: true
  - y: speed_up
  - y: read
model: forest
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
mondrian:
  lifetime:
  min_samples_split:
  online: false
scoring:
  engine:
  layout: breadth-first
  rows: 1000
  request_rows: 1
options: {}
record:
  wastes: false
  miss_curve: false
  trace:
repeats: 1
timeout:
sweep:
  builder:
  - baseline
  - reorganized
  - on-demand
  - combined
  - streaming
  machine.n_over_m:
  - 0.25
  - 1
  - 4
  - 8
