dataset:
  name: covertype
  rows: 50000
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
  prefetch: off
  name:
  os_memory: 0
  n_over_m:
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
  block_size: 4096
  policy: linux
  prefetcher: linux
  readahead: 131072
  backing: mapped
  cgroup_version: 2
  dirty_percent: 20
  kernel_bytes_per_page: 17
  random_hides_use: false
  refresh_statistics: true
scoring:
  rows: 300
  request_rows: 1
figure:
  name: latency
  x: memory_bytes
  series: scoring.layout
  panels:
  - y: cold_latency
  - y: warm_latency
forest:
  seed: 0
  max_depth:
  max_features: sqrt
  min_samples_leaf: 1
  candidates: varying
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
- model:
  - boosting
  forest.trees:
  - 100
  scoring.engine:
  - quickscorer
  machine.memory: &id001
  - 128KiB
  - 256KiB
  - 512KiB
  - 1MiB
  - 2MiB
  - 4MiB
- model:
  - boosting
  forest.trees:
  - 100
  scoring.engine:
  - walker
  scoring.layout: &id002
  - breadth-first
  - depth-first
  - packed
  machine.memory: *id001
- model:
  - forest
  forest.trees:
  - 40
  scoring.engine:
  - walker
  scoring.layout: *id002
  machine.memory:
  - 128KiB
  - 256KiB
  - 512KiB
  - 1MiB
  - 2MiB
  - 4MiB
  - 8MiB
