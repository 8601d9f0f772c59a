"""A `UnitPlan` as stages of SQL, and the `UnitTable` that they give."""
