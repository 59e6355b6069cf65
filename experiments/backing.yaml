dataset: {name: covertype}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  machine.backing: [swap, mapped]

figure:
  name: backing
  title: Swap against mapped files
  caption: The builders' own arrays are either anonymous memory that swaps, as in the paper, or mapped files.
  panels: [{y: time_s}, {y: cut}, {y: read}]
