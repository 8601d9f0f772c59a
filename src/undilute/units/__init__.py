"""One row per unit: the plan of it, and the table. Nothing above this package writes SQL."""
