dataset: {name: covertype}
forest: {trees: 25}
machine: paper
builder: baseline
sweep:
  machine.n_over_m: [0.25, 0.5, 0.75, 1, 2, 4, 8]

figure:
  name: motivation
  title: "Motivation: the baseline as memory shrinks"
  caption: The baseline's build time against N/M, relative to its time with the most memory, and what it reads.
  panels:
    - {y: slowdown, paper: {points: [[8, 25]]}}
    - {y: read}

claims:
  C1:
    paper: The baseline at N/M = 8 takes 25 times as long as at 0.25.
    ours: It takes {slowdown:.1f} times as long.
    fitted: true
    values:
      slowdown: {of: slowdown, where: {n_over_m: 8}}
    rules:
      - {value: slowdown, near: 25, by: 2.5}
  C2:
    paper: It is already slower at N/M = 0.75 and 1, because of its index structures.
    ours: It takes {at_three_quarters:.2f} times as long at 0.75, and {at_1:.2f} times at 1.
    values:
      at_three_quarters: {of: slowdown, where: {n_over_m: 0.75}}
      at_1: {of: slowdown, where: {n_over_m: 1}}
    rules:
      - {value: at_three_quarters, above: 1.05}
      - {value: at_1, above: 1.05}
