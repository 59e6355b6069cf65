dataset:
  name: covertype
  seed: 17
  path:
  generate:
  target:
  task:
  test_share: 0.2
  layout: rows
forest:
  trees: 2
  seed: 6
  max_features: sqrt
  min_samples_leaf: 1
  candidates: varying
machine:
  prefetch: off
  name:
  memory:
  os_memory: 0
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
  prefetcher: linux
  readahead: 131072
  backing: mapped
  cgroup_version: 2
  dirty_percent: 20
  kernel_bytes_per_page: 17
  random_hides_use: false
  refresh_statistics: true
options: {}
mode: simulated
record:
  wastes: false
  miss_curve: false
  trace:
sweep:
- dataset.rows:
  - 80000
  builder:
  - on-demand
  - combined
  machine.n_over_m:
  - 0.5
  - 2
  - 8
  - 16
- dataset.rows:
  - 320000
  builder:
  - on-demand
  - combined
  machine.n_over_m:
  - 1
  - 4
  - 16
  machine.prefetch:
  - on
- dataset.name:
  - sensorless
  - wearable
  builder:
  - on-demand
  - combined
  machine.n_over_m:
  - 4
- dataset.name:
  - sensorless
  - wearable
  builder:
  - on-demand
  - combined
  machine.n_over_m:
  - 2
  machine.prefetch:
  - on
- dataset.name:
  - wearable
  dataset.rows:
  - 60000
  forest.max_depth:
  - 4
  builder:
  - baseline
  - reorganized
  machine.n_over_m:
  - 0.5
  - 1
- dataset.name:
  - wearable
  dataset.rows:
  - 60000
  forest.max_depth:
  - 2
  builder:
  - baseline
  - reorganized
  machine.n_over_m:
  - 4
- dataset.rows:
  - 12000
  forest.max_depth:
  - 4
  builder:
  - baseline
  - reorganized
  machine.n_over_m:
  - 2
- dataset.name:
  - sensorless
  dataset.rows:
  - 24000
  forest.max_depth:
  - 3
  builder:
  - baseline
  - reorganized
  machine.n_over_m:
  - 0.5
  - 1
  machine.prefetch:
  - on
