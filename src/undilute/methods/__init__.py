"""A method is a choice of per-unit columns. The arithmetic that follows is the same for all."""
