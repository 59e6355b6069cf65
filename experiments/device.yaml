dataset: {name: sensorless}
forest: {trees: 25}
machine: {name: paper, n_over_m: 4}
sweep:
  builder: [baseline, reorganized, on-demand, combined]
  machine.device: [nvme, sata-ssd, emmc, sd-card, hdd]

figure:
  name: device
  title: Device
  caption: The CPU is the same for all, with the speed that was fitted on the SATA SSD.
  panels: [{y: time_s}, {y: speed_up}]
