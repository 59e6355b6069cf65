dataset: {name: covertype}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  machine.prefetch: [off, on]

figure:
  name: prefetch
  title: Prefetching, on and off
  caption: Each cut is against the baseline with the same setting.
  panels: [{y: time_s}, {y: cut}, {y: read}]

claims:
  C10:
    paper: Compares the gain with prefetching on and off. We lack its figures.
    ours: >-
      With prefetch off and on, reorganized cuts {reorganized_off:.1f}% and {reorganized_on:.1f}%, on-demand
      {on_demand_off:.1f}% and {on_demand_on:.1f}%, and combined {combined_off:.1f}% and {combined_on:.1f}%.
    values:
      reorganized_off: {of: cut, where: {builder: reorganized, prefetch: "off"}}
      reorganized_on: {of: cut, where: {builder: reorganized, prefetch: "on"}}
      on_demand_off: {of: cut, where: {builder: on-demand, prefetch: "off"}}
      on_demand_on: {of: cut, where: {builder: on-demand, prefetch: "on"}}
      combined_off: {of: cut, where: {builder: combined, prefetch: "off"}}
      combined_on: {of: cut, where: {builder: combined, prefetch: "on"}}
