"""Tests and intervals where a few large values would mislead Welch's."""
