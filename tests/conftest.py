import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import use_kernel
from threadpoolctl import threadpool_limits

threadpool_limits(1)  # several test processes would otherwise fight over the cores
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
