# The streaming builder against the best of the paper's, on slow and fast storage.
# Then: underwood compare DIR --against combined
forest: {trees: 10}
machine: {n_over_m: 8, prefetch: on, readahead: 32KiB}
sweep:
  dataset.name: [covertype, adult, wearable, sensorless, skin, usps, casp]
  machine.device: [sd-card, hdd, sata-ssd]
  builder: [combined, streaming]

figure: {x: dataset, series: device, against: combined, panels: [{y: speed_up}]}
