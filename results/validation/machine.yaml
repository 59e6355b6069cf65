# Measured by underwood calibrate.
# kernel: 7.3.0-fc-v793, mglru: absent, file_system: ext4, readahead: 524288, cgroup_version: 1
memory: 25273532416
os_memory: 819265536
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
  read_latency_us: 16.4
  write_latency_us: 16.1
  read_mb_per_s: 3710.0
  write_mb_per_s: 3720.0
  channels: 8
  rpm: 0
  track_seek_ms: 0
  stroke_seek_ms: 0
  capacity_gb: 1000
  source: measured by underwood calibrate, under a memory limit
cpu:
  step_ns: 0.384
  lookup_ns: 7.41
  divide_ns: 1.93
  copied_byte_ns: 0.0267
  python_call_ns: 4850.0
  system_call_ns: 2040.0
  minor_fault_ns: 2540.0
  write_fault_ns: 1360.0
  request_ns: 18200.0
  folio_ns: 1920.0
  buffer_page_ns: 1250.0
  slowdown: 1.0
