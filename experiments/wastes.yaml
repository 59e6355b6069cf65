dataset: {name: sensorless}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
record: {wastes: true}
sweep:
  builder: [baseline, reorganized, on-demand, combined]

figure:
  name: wastes
  title: The three wastes
  caption: What became of the bytes that each builder read. Rows outside the bootstrap count as unused rows.
  panels:
    - {title: block use, y: block_use}
    - {title: over-read, y: over_read}
    - {title: repeated loads, y: repeated}
