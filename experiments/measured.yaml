# The four builders on this host, under a real cgroup. It is small, since each of the baseline's misses takes real time.
dataset: {name: covertype, rows: 20000}
forest: {trees: 2, max_depth: 4}
machine: {prefetch: off}
mode: measured
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  machine.n_over_m: [0.25, 0.5, 1, 2, 4]
