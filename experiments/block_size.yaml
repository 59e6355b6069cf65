dataset: {name: sensorless}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  machine.block_size: [4KiB, 8KiB, 16KiB, 32KiB, 64KiB]

figure:
  name: block_size
  title: Block size
  caption: A miss loads its whole block. The page stays at 4 KiB.
  panels: [{y: time_s}, {y: cut}, {y: read}]
