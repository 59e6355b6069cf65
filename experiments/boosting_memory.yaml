# Boosting against N/M, for three sizes of its column blocks.
dataset: {name: covertype, rows: 400000}
model: boosting
forest: {trees: 5}
machine: {device: sata-ssd, prefetch: on}
sweep:
  boosting.block_rows: [256, 1024, 4096]
  machine.n_over_m: [0.5, 1, 2, 4, 8]

figure: {x: n_over_m, series: boosting.block_rows, panels: [{y: time_s, floor: true}, {y: io_time_s}, {y: read}]}
