"""A file for each kind of metric. Each lists its kinds in `KINDS`, which is how they are found."""
