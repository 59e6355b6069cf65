# The points on which `underwood validate` judges the simulator. Each runs for real, so sizes and depths are chosen to
# keep it under about a minute. With prefetch on, M is at least eight readahead windows of 512 KiB.
dataset: {name: covertype, seed: 17}
forest: {trees: 2, seed: 6}
machine: {prefetch: off}
sweep:
  # The builders that load what they need, on full trees.
  - {dataset.rows: [80000], builder: [on-demand, combined], machine.n_over_m: [0.5, 2, 8, 16]}
  - {dataset.rows: [320000], builder: [on-demand, combined], machine.n_over_m: [1, 4, 16], machine.prefetch: [on]}
  - {dataset.name: [sensorless, wearable], builder: [on-demand, combined], machine.n_over_m: [4]}
  - {dataset.name: [sensorless, wearable], builder: [on-demand, combined], machine.n_over_m: [2], machine.prefetch: [on]}
  # The builders that page, on shallow trees.
  - {dataset.name: [wearable], dataset.rows: [60000], forest.max_depth: [4], builder: [baseline, reorganized], machine.n_over_m: [0.5, 1]}
  - {dataset.name: [wearable], dataset.rows: [60000], forest.max_depth: [2], builder: [baseline, reorganized], machine.n_over_m: [4]}
  - {dataset.rows: [12000], forest.max_depth: [4], builder: [baseline, reorganized], machine.n_over_m: [2]}
  - {dataset.name: [sensorless], dataset.rows: [24000], forest.max_depth: [3], builder: [baseline, reorganized], machine.n_over_m: [0.5, 1], machine.prefetch: [on]}
