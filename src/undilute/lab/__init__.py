"""Simulation: worlds with known truth, calibration and planning on the user's data, and the interleaving study."""
