"""Trustworthy answers from online experiments, on far less traffic.

Each name loads on first use, so that a service which only interleaves imports nothing heavy.
"""

lazy import undilute.interleaving
lazy import undilute.lab  # noqa: F401
lazy from undilute.api.engines import check_engine
lazy from undilute.api.experiment import analyze, calibrate, compare, explain, plan
lazy from undilute.api.programme import analyze_all, analyze_summary, review
lazy from undilute.errors import UndiluteError
lazy from undilute.result import Result, load
lazy from undilute.spec.models import Experiment

__version__ = "0.1.0"
__all__ = [
    "Experiment",
    "Result",
    "UndiluteError",
    "analyze",
    "analyze_all",
    "analyze_summary",
    "calibrate",
    "check_engine",
    "compare",
    "explain",
    "load",
    "plan",
    "review",
]
