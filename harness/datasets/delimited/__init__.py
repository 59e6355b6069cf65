"""Delimited text, which CSV and ARFF share: dialect detection, tokenizing and parallel parsing."""
