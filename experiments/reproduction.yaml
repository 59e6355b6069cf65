# What `underwood reproduce` runs. Each experiment's file is written for the paper profile, and a profile lists its
# changes as they would be given on the command line: first those for all experiments, then each one's own.
experiments: [motivation, fig6, fig7, prefetch, cases, n_over_m, backing, block_size, device, layout, wastes]

profiles:
  paper:
    simulated:
      assumptions:
        - >-
          The data sets are Covertype, Sensorless, Adult and Skin, whole, with a fifth held out. Trees are fully grown,
          25 of them unless the figure varies that, with one seed.
    measured:
      leave_out: &simulated_only [block_size, device, wastes, backing]
      changes:
        all: [mode=measured, dataset.name=covertype, machine.backing=mapped, timeout=30min]
      assumptions:
        - &on_this_host >-
          These runs use this host's own device, kernel and CPU, so nothing is fitted. The builders' arrays are mapped
          files, since not every host has swap. The figures that need the simulator are left out.
        - >-
          Only Covertype is large enough for a real limit at N/M = 8. A run is stopped after 30 minutes, and then gives
          a lower bound.
  quick:
    simulated:
      changes:
        all: ["dataset.generate={features: 20, classes: 4, noise: 0.02}", dataset.rows=13000, forest.trees=5]
        fig7: ["forest.trees=[25, 50, 100, 150]", dataset.rows=4000]
        block_size: ["machine.block_size=[4KiB, 8KiB, 16KiB]"]
      assumptions:
        - The table is generated and has about 1 MB, forests have 5 trees, and M can be less than 8 prefetch windows.
    measured:
      leave_out: *simulated_only
      changes:
        all:
          - mode=measured
          - "dataset.generate={features: 49, classes: 4, noise: 0.02}"
          - dataset.rows=11000
          - "forest={trees: 2, max_depth: 3}"
          - "machine={backing: mapped, prefetch: off, n_over_m: 1}"
          - timeout=1min
        motivation: ["machine.n_over_m=[0.25, 0.5, 0.75, 1, 2]"]
        fig6: ["machine.n_over_m=[0.5, 1, 2]"]
        n_over_m: ["machine.n_over_m=[0.25, 0.5, 1, 2]"]
        fig7: ["forest.trees=[2, 4, 6]"]
        prefetch: ["machine.prefetch=[off, on]"]
      assumptions:
        - *on_this_host
        - The table is generated and has about 2 MB, trees are few and shallow, and N/M goes up to 2.

assumptions:
  - >-
    We have the paper's abstract and a third party's summary, not its full text. Its data sets, hardware, block size and
    per-point values are unknown to us, and so are its experiments 5 to 8. The builders are our reading of those texts.
  - >-
    The simulated machine has one core, a SATA SSD with 4 KiB blocks, Linux's two-list page cache, and Linux 6.1's
    readahead with a window of 32 KiB. The baseline's and the reorganized builder's arrays are anonymous memory, and swap.
  - >-
    One number is fitted: how slowly the simulated CPU does the builders' own work. It is fitted to C1 alone, on Covertype.
    The kernel's costs and the device's are not scaled. Every other claim is a prediction.
  - >-
    Tables are stored by rows, in 4-byte cells. A node tries the square root of the number of features, and passes over
    those that are constant in it.
  - >-
    The paper's ranges and means are compared with ours at N/M = 1, 2, 4 and 8. Figures that hold N/M fixed use 4. A cut
    agrees with the paper's if it is within 10 percentage points. These rules were written before the runs.
