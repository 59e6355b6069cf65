"""Operating-system utilities: scratch directories, atomic writes, mappings, checksums and threads."""
