# Rows arrive in ten batches. A Mondrian forest learns each row once, and the other forests are retrained on all so far.
dataset: {name: letter, test_share: 0.25}
forest: {trees: 50}
machine: {memory: 1GiB}
mondrian: {online: true}
sweep:
  model: [mondrian, extra-trees, forest]
  dataset.rows: [1500, 3000, 4500, 6000, 7500, 9000, 10500, 12000, 13500, 15000]

figure: {name: time, x: rows, x_label: training rows, panels: [{y: accuracy}, {x: total_time_s, y: accuracy}]}
