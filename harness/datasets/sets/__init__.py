"""Built-in data: public data sets by name, and a seeded generator."""
