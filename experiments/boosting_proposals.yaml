# Split proposals that are made once for a tree (approx), or again in each node (local). ε is 1 / max_bin.
dataset: {name: casp}
model: boosting
forest: {trees: 30}
machine: {n_over_m: 0.02}
sweep:
  boosting.tree_method: [exact, approx, local]
  boosting.max_bin: [2, 3, 5, 10, 20, 50]

figure:
  x: boosting.max_bin
  x_label: proposals for each feature (1/ε)
  series: boosting.tree_method
  panels: [{y: accuracy}, {y: time_s}]
