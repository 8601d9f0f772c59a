"""Corrections for many tests."""

import numpy as np


def holm(p_values: list[float]) -> list[float]:
    """Adjusted p-values that bound the chance of any false discovery."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in adjusted]


def benjamini_hochberg(p_values: list[float]) -> list[float]:
    """Adjusted p-values that bound the expected share of false discoveries."""
    order = np.argsort(p_values)
    scaled = np.sort(p_values) * len(order) / np.arange(1, len(order) + 1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return [min(float(p), 1.0) for p in adjusted]
