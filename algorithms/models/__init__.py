"""A trained ensemble, its file, checkpoints, and the sink that trainers write to."""
