import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

# Several test processes would otherwise fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def use_kernel(monkeypatch):
    """Small tables go the way of large ones, in many blocks."""
    monkeypatch.setattr("undilute.engines.duck.LARGE", 0)
    monkeypatch.setattr("undilute.units.arrays.reading.SMALL", 0)
    monkeypatch.setattr("undilute.units.arrays.stores._MOST_ROWS", 2_500)


@pytest.fixture
def kernel(monkeypatch):
    use_kernel(monkeypatch)


@pytest.fixture(autouse=True)
def kernel_everywhere(monkeypatch):
    if os.environ.get("UNDILUTE_KERNEL"):
        use_kernel(monkeypatch)


@pytest.fixture(scope="session")
def datasets():
    folder = os.environ.get("UNDILUTE_DATASETS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("UNDILUTE_DATASETS does not name the folder of public data")
    return Path(folder)
