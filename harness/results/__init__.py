"""The results directory: the run table, provenance and atomic commits."""
