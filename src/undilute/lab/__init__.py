"""Simulation: worlds with known truth, calibration, planning and the interleaving study."""

from importlib import import_module
from typing import Any

_HOMES = {"Search": "worlds", "Whales": "worlds", "load_market": "sato.markets", "study": "sato.run"}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'undilute.lab' has no attribute {name!r}")
    return getattr(import_module(f"undilute.lab.{_HOMES[name]}"), name)
