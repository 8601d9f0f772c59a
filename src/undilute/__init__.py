"""Trustworthy answers from online experiments, on far less traffic."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from undilute.api import analyze, calibrate, compare, explain, plan
    from undilute.errors import UndiluteError
    from undilute.result import Result, load
    from undilute.spec.models import Experiment

__version__ = "0.1.0"
__all__ = [
    "Experiment",
    "Result",
    "UndiluteError",
    "analyze",
    "calibrate",
    "compare",
    "explain",
    "load",
    "plan",
]

_HOMES = {"Experiment": "spec.models", "Result": "result", "load": "result", "UndiluteError": "errors"}


def __getattr__(name: str) -> Any:
    """Load on first use, so that a service which only interleaves imports nothing heavy."""
    if name in ("lab", "interleaving"):
        return import_module(f"undilute.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'undilute' has no attribute {name!r}")
    return getattr(import_module(f"undilute.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
