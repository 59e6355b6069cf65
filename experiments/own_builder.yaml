# A builder of one's own against the paper's best two, over five seeds. Then: underwood compare DIR --against combined
dataset:
  generate: {features: 40, classes: 5, noise: 0.02}
  rows: 40000
forest: {trees: 5}
machine: {device: sd-card, prefetch: on, readahead: 32KiB}
repeats: 5
sweep:
  builder: [on-demand, combined, builders/compacting.py]
  machine.n_over_m: [2, 4, 8, 16]
