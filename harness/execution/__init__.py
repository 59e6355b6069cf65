"""Planning, scheduling and caching runs, simulated or measured, on this host or on a Dask cluster."""
