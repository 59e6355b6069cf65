"""Figures, comparisons, claim verdicts and the report, all derived from a runs table. Nothing here starts a run."""
