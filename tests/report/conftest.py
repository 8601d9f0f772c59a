import numpy as np
import pytest
from support import interleaved

import undilute
from undilute.lab.worlds import Search, Whales


@pytest.fixture(scope="session")
def hostile():
    return ["<script>alert(1)</script>", "[red]x[/red]", "$x^{$", "=1+1", "\x1b[2J日本" + "w" * 80]


@pytest.fixture(scope="session")
def results(hostile):
    """One result of each kind, with hostile text wherever a label can stand."""
    split = dict.fromkeys(["control", hostile[0], hostile[3]], 1)
    world = Search(4_000, reach=0.8, rate=0.3).draw(split=split)
    tables = world.tables | {"orders": Whales(4_000).draw().tables["orders"]}
    tables["assignments"]["platform"] = np.resize(hostile, 4_000)
    world.spec["events"]["orders"] = {"table": "orders", "time": "ordered_at"}
    metrics = {
        hostile[2]: world.spec["metrics"]["success_rate"],
        hostile[1]: {"events": "orders", "sum": "amount", "strata": {"by": "platform"}, "cap": 0.99},
    }
    spec = world.spec | {
        "name": hostile[0],
        "metrics": metrics,
        "analysis": {"primary": hostile[2], "segments": ["platform"]},
    }
    return {
        "analysis": undilute.analyze(spec, tables, daily=True),
        "calibration": undilute.calibrate(spec, tables, 20),
        "plan": undilute.plan(spec | {"metrics": {hostile[2]: metrics[hostile[2]]}}, tables, 0.05),
        "comparison": undilute.compare(*interleaved(200, rankers=hostile[:2])[:2], "bought", hostile[0]),
    }
