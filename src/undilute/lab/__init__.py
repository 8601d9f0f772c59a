"""Simulation: worlds with known truth, calibration, planning and the interleaving study."""

lazy from undilute.lab.sato.markets import load_market
lazy from undilute.lab.sato.run import study
lazy from undilute.lab.worlds import Search, Whales

__all__ = ["Search", "Whales", "load_market", "study"]
