"""Spec to SQL. These modules write text and run nothing."""
