import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import undilute
from undilute.lab.worlds import Search
from undilute.spec.models import KINDS

ROOT = Path(undilute.__file__).parent
MODULES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.rglob("*.py")}


def outside(*rooms):
    return {name: text for name, text in MODULES.items() if not name.startswith(rooms)}


def test_no_sql_is_written_or_fetched_above_the_unit_table():
    below = (
        "units/",
        "sources/",
        "engines/",
        "comparison/reading",
        "comparison/stages",
        "comparison/log_checks",
    )
    sql = re.compile(r"SELECT |CASE WHEN|GROUP BY|\.fetch\(|\.any_row\(")
    assert [name for name, text in outside(*below).items() if sql.search(text)] == []


def test_only_metrics_knows_the_kinds():
    asks = re.compile(rf"""(kind|key) (==|!=|in|not in) \(?"({"|".join(KINDS)})\"""")
    assert [name for name, text in outside("metrics/", "spec/").items() if asks.search(text)] == []


def test_each_finding_is_made_in_one_module():
    places = defaultdict(set)
    for name, text in MODULES.items():
        for call in ast.walk(ast.parse(text)):
            is_finding = isinstance(call, ast.Call) and ast.unparse(call.func) in ("Finding", "Question")
            if is_finding and call.args and isinstance(call.args[0], ast.Constant):
                places[call.args[0].value].add(name)
    assert len(places) > 20
    assert {code: names for code, names in places.items() if len(names) > 1} == {}


@pytest.mark.parametrize(("leaks", "scope"), [(0, "session"), (1, "user")])
def test_every_verb_uses_the_same_methods_and_scope(leaks, scope):
    world = Search(8_000, reach=0.5, carry_over=0.15 * leaks).draw(2)
    metrics = {"successes": world.spec["metrics"]["successes"]}
    spec = world.spec | {
        "trigger": world.spec["trigger"] | {"scope": "session"},
        "metrics": metrics,
        "analysis": {},
    }
    analysed, calibrated = undilute.analyze(spec, world.tables), undilute.calibrate(spec, world.tables, 20)
    planned = undilute.plan(spec, world.tables, 0.1)
    methods = [one.method for one in analysed.effects]
    for result in (analysed, calibrated, planned):
        assert result.coverage.scope_used == {"successes": scope}
    assert f"'successes': {', '.join(methods)}, under {scope} scope" in undilute.explain(spec, world.tables)
    assert [one.method for one in calibrated.calibration] == [one for one in methods if one != "outside"]
    assert [one.method for one in planned.plan][-1] == next(
        one.method for one in analysed.effects if one.headline
    )
