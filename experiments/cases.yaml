dataset: {name: covertype}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
sweep:
  builder: [baseline, on-demand]
  options.load_subtrees: [false, true]
  options.load_columns: [false, true]

figure:
  name: cases
  title: The three on-demand cases
  caption: >-
    Case 1 loads a whole subtree, case 2 loads one node's candidate columns, and case 3 reads a node in chunks. A node
    takes the first case that is on and fits.
  x: [options.load_subtrees, options.load_columns]
  x_label: cases that are on
  ticks: ["3", "2, 3", "1, 3", "1, 2, 3"]
  panels:
    - {y: cut, builders: [on-demand]}
    - {y: time_s, builders: [on-demand]}
    - {y: read, builders: [on-demand]}

claims:
  C11:
    paper: Splits on-demand's gain among its three cases. We lack its figures.
    ours: >-
      Case 3 alone cuts {chunks:.1f}%; with case 2, {columns:.1f}%; with case 1, {subtrees:.1f}%; all three, {all:.1f}%.
    values:
      chunks: {of: cut, where: {builder: on-demand, options.load_subtrees: false, options.load_columns: false}}
      columns: {of: cut, where: {builder: on-demand, options.load_subtrees: false, options.load_columns: true}}
      subtrees: {of: cut, where: {builder: on-demand, options.load_subtrees: true, options.load_columns: false}}
      all: {of: cut, where: {builder: on-demand, options.load_subtrees: true, options.load_columns: true}}
