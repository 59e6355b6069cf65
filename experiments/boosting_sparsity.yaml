# Boosting's work against the share of cells that are missing.
dataset: {generate: {features: 100, classes: 2}, rows: 50000}
model: boosting
forest: {trees: 30}
machine: {n_over_m: 0.05}
sweep:
  boosting.tree_method: [exact, hist]
  dataset.generate.missing: [0, 0.25, 0.5, 0.75, 0.9, 0.99]

figure:
  x: dataset.generate.missing
  x_label: share of cells that are missing
  series: boosting.tree_method
  panels: [{y: time_s}]
