machine: {name: paper, n_over_m: 4}
sweep:
  dataset.name: [covertype, sensorless, adult, skin]
  builder: [baseline, reorganized]
  forest.trees: [25, 50, 75, 100, 125, 150]

figure:
  name: fig7
  title: "Figure 7: reorganization against the number of trees"
  caption: The first tree and the rewrite are paid once, so their share of the time falls as trees are added.
  x: trees
  series: dataset
  panels:
    - {title: (7a) cut, y: cut, builders: [reorganized], paper: {range: [41, 80]}}
    - {title: (7b) cost of reorganizing, y: setup_share, builders: [reorganized]}
    - {title: (7c) I/O, y: [io_cut, cut], builders: [reorganized]}

claims:
  C7:
    paper: Reorganized cuts 41 to 80%; the cut rises clearly from 25 to 50 trees, then levels off.
    ours: >-
      It cuts {least:z.0f} to {most:.0f}%; on average {with_25:.1f}% with 25 trees, {with_50:.1f}% with 50 and
      {with_150:.1f}% with 150.
    values:
      least: {of: cut, take: min, where: {builder: reorganized}}
      most: {of: cut, take: max, where: {builder: reorganized}}
      with_25: {of: cut, where: {builder: reorganized, trees: 25}}
      with_50: {of: cut, where: {builder: reorganized, trees: 50}}
      with_150: {of: cut, where: {builder: reorganized, trees: 150}}
    rules:
      - {value: least, near: 41, by: 10}
      - {value: most, near: 80, by: 10}
      - {value: with_50, above: with_25, by: 2}
      - {value: with_150, near: with_50, by: 5}
  C8:
    paper: The share of time spent on T0 and the rewrite falls as trees are added (our reading).
    ours: It is {with_25:.1f}% with 25 trees, {with_50:.1f}% with 50 and {with_150:.1f}% with 150.
    values:
      with_25: {of: setup_share, where: {builder: reorganized, trees: 25}}
      with_50: {of: setup_share, where: {builder: reorganized, trees: 50}}
      with_150: {of: setup_share, where: {builder: reorganized, trees: 150}}
    rules:
      - {value: with_50, below: with_25}
      - {value: with_150, below: with_50}
  C9:
    paper: The cut in I/O time follows the cut in total time.
    ours: The cut in I/O time is {least_gap:+.1f} to {most_gap:+.1f} points from the cut in total time.
    values:
      least_gap: {of: cut_gap, take: min, where: {builder: reorganized}}
      most_gap: {of: cut_gap, take: max, where: {builder: reorganized}}
    rules:
      - {value: least_gap, near: 0, by: 10}
      - {value: most_gap, near: 0, by: 10}
