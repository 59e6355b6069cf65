# More points for `underwood validate`: other data, regression, the column layout, and hard cases.
dataset: {name: adult, seed: 18}
forest: {trees: 3, seed: 11}
machine: {prefetch: off}
sweep:
  - {builder: [on-demand, combined], machine.n_over_m: [1, 2]}
  - dataset.generate: {features: [24], classes: [0], noise: [0.3], missing: [0.05]}
    dataset.rows: [150000]
    forest.max_depth: [12]
    dataset.layout: [rows, columns]
    builder: [combined]
    machine.n_over_m: [3]
    machine.prefetch: [off, on]
  - {forest.max_depth: [5], builder: [baseline, reorganized], machine.n_over_m: [0.75, 1.25]}
  - {dataset.name: [letter], forest.trees: [2], forest.max_depth: [6], builder: [baseline, reorganized], machine.n_over_m: [0.75]}
  # The table and its ranks only just overflow M.
  - {dataset.name: [usps], dataset.rows: [2000], forest.max_depth: [4], builder: [baseline], machine.n_over_m: [0.5]}
  # Two and four readahead windows of 512 KiB.
  - {builder: [on-demand], forest.trees: [1], machine.n_over_m: [1, 2], machine.prefetch: [on]}
