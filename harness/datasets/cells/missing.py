"""The tokens that denote a missing cell, in lower case."""

MISSING_IN_TEXT = frozenset({"", "?", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
# In a text column, the additional tokens are ordinary categories.
MISSING_IN_NUMBERS = MISSING_IN_TEXT.union(
    ("na", "n.a.", "nat", "none", "nil", "missing", "-", "--", "\u2013", "\u2014", ".")
)
