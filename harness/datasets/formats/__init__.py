"""The file formats: one `*_file` module for each, which implements `TableReader`."""
