dataset: {name: covertype}
forest: {trees: 25}
machine: paper
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  machine.n_over_m: [0.25, 0.5, 1, 2, 4, 8]

figure:
  name: n_over_m
  title: All four builders against N/M
  caption: Build time, the cut against the baseline, and the bytes read.
  panels: [{y: time_s}, {y: cut}, {y: read}]
