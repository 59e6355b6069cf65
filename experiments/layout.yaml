dataset: {name: sensorless}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  dataset.layout: [rows, columns]

figure:
  name: layout
  title: Layout
  caption: The paper draws blocks of whole rows, while ranger stores columns. Each cut is against the baseline on the same layout.
  panels: [{y: time_s}, {y: cut}, {y: read}]
