"""Engines run SQL stages and return small tables. Each has a file, with its connection and its dialect."""
