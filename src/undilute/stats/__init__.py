"""The statistics: pure NumPy on small summaries, with a leading batch axis. No SQL and no I/O."""
