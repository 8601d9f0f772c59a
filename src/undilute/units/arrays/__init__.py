"""A `UnitTable` whose answers NumPy computes, a block of units at a time. It serves DuckDB."""
