# Measured by underwood calibrate.
# kernel: 7.3.0-fc-v793, mglru: absent, file_system: ext4, readahead: 524288, cgroup_version: 1
memory: 25273532416
os_memory: 597577728
cores: 2
page_size: 4096
block_size: 4096
policy: linux
prefetch: on
prefetcher: linux
random_hides_use: true
readahead: 524288
cgroup_version: 1
dirty_percent: 20
device:
  name: vda
  read_latency_us: 14.8
  write_latency_us: 15.1
  read_mb_per_s: 3480.0
  write_mb_per_s: 3420.0
  channels: 8
  rpm: 0
  track_seek_ms: 0
  stroke_seek_ms: 0
  capacity_gb: 1000
  source: measured by underwood calibrate, under a memory limit
cpu:
  step_ns: 0.361
  lookup_ns: 7.21
  divide_ns: 1.92
  copied_byte_ns: 0.0258
  python_call_ns: 4500.0
  system_call_ns: 1940.0
  minor_fault_ns: 2540.0
  write_fault_ns: 1320.0
  request_ns: 17600.0
  folio_ns: 1920.0
  buffer_page_ns: 1260.0
  slowdown: 1.0
