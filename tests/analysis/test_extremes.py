import pytest
from support import logs, spec_of, with_history

import undilute

TABLES = logs(3, users=1_500)


@pytest.mark.parametrize("trigger", [None, "user", "session"])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_an_extreme_is_each_units_own_averaged_over_those_that_have_one(kind, trigger):
    spec = spec_of({"m": {"events": "e", kind: "amount - 50"}})
    if trigger:
        spec["trigger"] = {"events": "e", "when": "fired", "scope": trigger}
    spec = with_history(spec) | {"analysis": {"daily": True, "methods": "all"}}
    result = undilute.analyze(spec, TABLES)
    rows = TABLES["e"].merge(TABLES["a"], on="user", suffixes=("", "_assigned"))
    rows = rows[rows["at"] < "2026-02-13"]
    own = rows[rows["at"] >= rows["at_assigned"]].groupby(["variant", "user"])["amount"].agg(kind) - 50
    means = own.groupby("variant").mean()
    rows = {one.method: one for one in result.effects}
    assert [rows["raw"].control_value, rows["raw"].variant_value] == pytest.approx(means.tolist())
    assert rows["adjusted"].se < 1.02 * rows["raw"].se
    assert result.daily[-1].effect == pytest.approx(rows["adjusted"].effect)
    early = undilute.analyze(spec, TABLES, as_of=result.daily[4].last_day)
    then = next(one for one in early.effects if one.headline)
    assert result.daily[4].effect == pytest.approx(then.effect, abs=0.05 * then.se)
