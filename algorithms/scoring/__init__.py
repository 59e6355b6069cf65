"""Scoring: trees are encoded as 64-bit words, feature values become 16-bit ranks, and an engine evaluates them."""
