"""Parse a cell's text as a number, a date or a missing value, with exact scalar parsers and fast array parsers."""
