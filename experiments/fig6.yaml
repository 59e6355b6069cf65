forest: {trees: 25}
machine: paper
sweep:
  dataset.name: [covertype, sensorless, adult, skin]
  builder: [baseline, reorganized, on-demand, combined]
  machine.n_over_m: [1, 2, 4, 8]

figure:
  name: fig6
  title: "Figure 6: the cut against N/M"
  caption: The share of the baseline's time that each builder saves, on each data set, beside the paper's range and mean.
  x: n_over_m
  series: dataset
  panels:
    - {title: (6a) reorganized, y: cut, builders: [reorganized], paper: {range: [35, 74], mean: 58}}
    - {title: (6b) on-demand, y: cut, builders: [on-demand], paper: {range: [20, 77], mean: 64}}
    - {title: (6c) combined, y: cut, builders: [combined], paper: {range: [51, 95], mean: 78}}

claims:
  C3:
    paper: Reorganized cuts 35 to 74%, 58% on average, and less at large N/M (our reading).
    ours: It cuts {least:z.0f} to {most:.0f}%, {mean:.0f}% on average; {at_2:.0f}% at N/M = 2 and {at_8:.0f}% at 8.
    values:
      least: {of: cut, take: min, where: {builder: reorganized}}
      most: {of: cut, take: max, where: {builder: reorganized}}
      mean: {of: cut, where: {builder: reorganized}}
      at_2: {of: cut, where: {builder: reorganized, n_over_m: 2}}
      at_8: {of: cut, where: {builder: reorganized, n_over_m: 8}}
    rules:
      - {value: least, near: 35, by: 10}
      - {value: most, near: 74, by: 10}
      - {value: mean, near: 58, by: 10}
      - {value: at_8, below: at_2}
  C4:
    paper: On-demand cuts 20 to 77%, 64% on average, and holds up as N/M grows.
    ours: It cuts {least:z.0f} to {most:.0f}%, {mean:.0f}% on average; {at_2:.0f}% at N/M = 2 and {at_8:.0f}% at 8.
    values:
      least: {of: cut, take: min, where: {builder: on-demand}}
      most: {of: cut, take: max, where: {builder: on-demand}}
      mean: {of: cut, where: {builder: on-demand}}
      at_2: {of: cut, where: {builder: on-demand, n_over_m: 2}}
      at_8: {of: cut, where: {builder: on-demand, n_over_m: 8}}
    rules:
      - {value: least, near: 20, by: 10}
      - {value: most, near: 77, by: 10}
      - {value: mean, near: 64, by: 10}
      - {value: at_8, above: at_2, by: -5}
  C5:
    paper: Combined is best on average, 78%, though sometimes behind on-demand. The abstract says 51 to 95%.
    ours: >-
      It cuts {least:z.0f} to {most:.0f}%, {mean:.1f}% on average, against {on_demand:.1f}% for on-demand and
      {reorganized:.1f}% for reorganized. At worst it is {worst_against_on_demand:.2f} times as fast as on-demand.
    values:
      least: {of: cut, take: min, where: {builder: combined}}
      most: {of: cut, take: max, where: {builder: combined}}
      mean: {of: cut, where: {builder: combined}}
      on_demand: {of: cut, where: {builder: on-demand}}
      reorganized: {of: cut, where: {builder: reorganized}}
      worst_against_on_demand: {of: speed_up, take: min, against: on-demand, where: {builder: combined}}
    rules:
      - {value: mean, above: on_demand}
      - {value: mean, above: reorganized}
      - {value: worst_against_on_demand, below: 1}
      - {value: least, near: 51, by: 10}
      - {value: most, near: 95, by: 10}
      - {value: mean, near: 78, by: 10}
  C6:
    paper: At N/M = 4 the three cut 63%, 71% and about 75%.
    ours: They cut {reorganized:.0f}%, {on_demand:.0f}% and {combined:.0f}%.
    values:
      reorganized: {of: cut, where: {builder: reorganized, n_over_m: 4}}
      on_demand: {of: cut, where: {builder: on-demand, n_over_m: 4}}
      combined: {of: cut, where: {builder: combined, n_over_m: 4}}
    rules:
      - {value: reorganized, near: 63, by: 10}
      - {value: on_demand, near: 71, by: 10}
      - {value: combined, near: 75, by: 10}
  C12:
    paper: Accuracy is unchanged.
    ours: "{equal_forests:.0%} of the forests equal the baseline's, bit for bit. Accuracy falls by at most {change:zg}."
    values:
      equal_forests: {of: same_forest, where: {builder: [reorganized, on-demand, combined]}}
      change: {of: accuracy_change, take: min, where: {builder: [reorganized, on-demand, combined]}}
    rules:
      - {value: equal_forests, near: 1}
      - {value: change, near: 0}
