"""From recipes and a unit table to sums, fits and the numbers of a record."""
