# One row at a time through a model that is paged from storage: boosted trees with both engines, and a deep forest.
dataset: {name: covertype, rows: 50000}
machine: {device: sata-ssd, prefetch: off}
scoring: {rows: 300}
sweep:
  - model: [boosting]
    forest.trees: [100]
    scoring.engine: [quickscorer]
    machine.memory: &small [128KiB, 256KiB, 512KiB, 1MiB, 2MiB, 4MiB]
  - model: [boosting]
    forest.trees: [100]
    scoring.engine: [walker]
    scoring.layout: &layouts [breadth-first, depth-first, packed]
    machine.memory: *small
  - model: [forest]
    forest.trees: [40]
    scoring.engine: [walker]
    scoring.layout: *layouts
    machine.memory: [128KiB, 256KiB, 512KiB, 1MiB, 2MiB, 4MiB, 8MiB]

figure: {name: latency, x: memory_bytes, series: scoring.layout, panels: [{y: cold_latency}, {y: warm_latency}]}
