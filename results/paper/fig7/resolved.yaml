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
  name: fig7
  title: 'Figure 7: reorganization against the number of trees'
  caption: The first tree and the rewrite are paid once, so their share of the time falls as trees are added.
  x: trees
  series: dataset
  panels:
  - title: (7a) cut
    y: cut
    builders:
    - reorganized
    paper:
      range:
      - 41
      - 80
  - title: (7b) cost of reorganizing
    y: setup_share
    builders:
    - reorganized
  - title: (7c) I/O
    y:
    - io_cut
    - cut
    builders:
    - reorganized
claims:
  C7:
    paper: Reorganized cuts 41 to 80%; the cut rises clearly from 25 to 50 trees, then levels off.
    ours: It cuts {least:z.0f} to {most:.0f}%; on average {with_25:.1f}% with 25 trees, {with_50:.1f}% with 50 and {with_150:.1f}% with 150.
    values:
      least:
        of: cut
        take: min
        where:
          builder: reorganized
      most:
        of: cut
        take: max
        where:
          builder: reorganized
      with_25:
        of: cut
        where:
          builder: reorganized
          trees: 25
      with_50:
        of: cut
        where:
          builder: reorganized
          trees: 50
      with_150:
        of: cut
        where:
          builder: reorganized
          trees: 150
    rules:
    - value: least
      near: 41
      by: 10
    - value: most
      near: 80
      by: 10
    - value: with_50
      above: with_25
      by: 2
    - value: with_150
      near: with_50
      by: 5
  C8:
    paper: The share of time spent on T0 and the rewrite falls as trees are added (our reading).
    ours: It is {with_25:.1f}% with 25 trees, {with_50:.1f}% with 50 and {with_150:.1f}% with 150.
    values:
      with_25:
        of: setup_share
        where:
          builder: reorganized
          trees: 25
      with_50:
        of: setup_share
        where:
          builder: reorganized
          trees: 50
      with_150:
        of: setup_share
        where:
          builder: reorganized
          trees: 150
    rules:
    - value: with_50
      below: with_25
    - value: with_150
      below: with_50
  C9:
    paper: The cut in I/O time follows the cut in total time.
    ours: The cut in I/O time is {least_gap:+.1f} to {most_gap:+.1f} points from the cut in total time.
    values:
      least_gap:
        of: cut_gap
        take: min
        where:
          builder: reorganized
      most_gap:
        of: cut_gap
        take: max
        where:
          builder: reorganized
    rules:
    - value: least_gap
      near: 0
      by: 10
    - value: most_gap
      near: 0
      by: 10
dataset:
  path:
  generate:
  target:
  task:
  rows:
  test_share: 0.2
  seed: 0
  layout: rows
forest:
  seed: 0
  max_depth:
  max_features: sqrt
  min_samples_leaf: 1
  candidates: varying
options: {}
mode: simulated
record:
  wastes: false
  miss_curve: false
  trace:
repeats: 1
timeout:
sweep:
  dataset.name:
  - covertype
  - sensorless
  - adult
  - skin
  builder:
  - baseline
  - reorganized
  forest.trees:
  - 25
  - 50
  - 75
  - 100
  - 125
  - 150
