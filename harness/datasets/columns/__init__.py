"""Infer a schema from batches of cells, and convert the batches to float64."""
