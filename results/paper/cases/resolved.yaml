dataset:
  name: covertype
  path:
  generate:
  target:
  task:
  rows:
  test_share: 0.2
  seed: 0
  layout: rows
forest:
  trees: 25
  seed: 0
  max_depth:
  max_features: sqrt
  min_samples_leaf: 1
  candidates: varying
machine:
  name: paper
  n_over_m: 4.0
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
    slowdown: 114.0
  page_size: 4096
  block_size: 4096
  policy: linux
  prefetch: on
  prefetcher: linux-6-1
  readahead: 32768
  backing: swap
  cgroup_version: 2
  dirty_percent: 20
  kernel_bytes_per_page: 17
  random_hides_use: false
  refresh_statistics: true
figure:
  name: cases
  title: The three on-demand cases
  caption: Case 1 loads a whole subtree, case 2 loads one node's candidate columns, and case 3 reads a node in chunks. A node takes the first case that is on and fits.
  x:
  - options.load_subtrees
  - options.load_columns
  x_label: cases that are on
  ticks:
  - '3'
  - 2, 3
  - 1, 3
  - 1, 2, 3
  panels:
  - y: cut
    builders:
    - on-demand
  - y: time_s
    builders:
    - on-demand
  - y: read
    builders:
    - on-demand
claims:
  C11:
    paper: Splits on-demand's gain among its three cases. We lack its figures.
    ours: Case 3 alone cuts {chunks:.1f}%; with case 2, {columns:.1f}%; with case 1, {subtrees:.1f}%; all three, {all:.1f}%.
    values:
      chunks:
        of: cut
        where:
          builder: on-demand
          options.load_subtrees: false
          options.load_columns: false
      columns:
        of: cut
        where:
          builder: on-demand
          options.load_subtrees: false
          options.load_columns: true
      subtrees:
        of: cut
        where:
          builder: on-demand
          options.load_subtrees: true
          options.load_columns: false
      all:
        of: cut
        where:
          builder: on-demand
          options.load_subtrees: true
          options.load_columns: true
mode: simulated
record:
  wastes: false
  miss_curve: false
  trace:
repeats: 1
timeout:
sweep:
  builder:
  - baseline
  - on-demand
  options.load_subtrees:
  - false
  - true
  options.load_columns:
  - false
  - true
