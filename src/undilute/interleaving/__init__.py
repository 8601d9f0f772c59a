"""Serve a random mix of rankers' lists, with exact propensities. Imports the standard library only."""

from undilute.interleaving.serving import Interleaving, interleave

__all__ = ["Interleaving", "interleave"]
