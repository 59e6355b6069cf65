# The paper's four builders and ours against N/M, on a sample of Covertype.
dataset: {name: covertype, rows: 100000}
forest: {trees: 5, seed: 7, max_depth: null}
machine: {device: sata-ssd, block_size: 4KiB, prefetch: off}
mode: simulated
sweep:
  builder: [baseline, reorganized, on-demand, combined, streaming]
  machine.n_over_m: [0.25, 1, 4, 8]

figure: {panels: [{y: time_s, floor: true}, {y: speed_up}, {y: read}]}
