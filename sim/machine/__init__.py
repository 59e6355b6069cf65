"""The simulated machine, as kernels over one `state`: an access goes to `faults`, `page_loading` and `block_io`."""
