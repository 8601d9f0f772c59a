"""Many experiments at once, and against each other."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support import METRICS, arms, assert_same_effects, at, codes, logs, spec_of, use_kernel, with_history

import undilute
from undilute import UndiluteError
from undilute.cli import main
from undilute.engines.duck import DuckDB


@pytest.mark.parametrize("kind", ["frames", "csv", "kernel"])
def test_together_they_give_what_each_gives_alone(kind, tmp_path, monkeypatch):
    tables, specs = logs(), []
    tables["a"] = pd.concat(
        [logs(seed)["a"].sample(600, random_state=seed).assign(test=seed) for seed in range(4)]
    )
    for seed, zone in enumerate(["UTC", "UTC", "Asia/Tokyo", "UTC"]):
        spec = with_history(spec_of(dict(list(METRICS.items())[: 6 if seed else 2])))
        spec["assignments"]["where"], spec["window"]["timezone"] = f"test = {seed}", zone
        for source in (spec["assignments"], spec["events"]["e"]) if kind == "csv" else ():
            tables[source["table"]].to_csv(path := tmp_path / f"{source['table']}.csv", index=False)
            source["table"] = str(path)
        specs.append(spec)
    if kind == "kernel":
        use_kernel(monkeypatch)
    broken = spec_of({"y": {"events": "e", "sum": "CAST(kind AS DOUBLE)"}})
    *found, last = undilute.analyze_all([*specs[:3], broken, specs[3]], tables)
    assert isinstance(found.pop(), UndiluteError)
    for spec, together in zip(specs, [*found, last], strict=True):
        alone = undilute.analyze(spec, tables)
        assert_same_effects(together, alone)
        assert (together.findings, together.inputs) == (alone.findings, alone.inputs)


def test_a_log_is_read_once(monkeypatch):
    use_kernel(monkeypatch)
    read, batches = [], DuckDB.batches
    monkeypatch.setattr(
        DuckDB,
        "batches",
        lambda self, sql, *more, **keys: read.append(sql) or batches(self, sql, *more, **keys),
    )
    undilute.analyze_all([spec_of({"y": METRICS["sum"]})] * 3, logs())
    assert sum("_e_rows" in sql for sql in read) == 1


def overlapping(first, second, y, **assignments):
    table = pd.DataFrame(
        {"u": range(len(y)), "one": first, "two": second, "y": y, "at": at(np.linspace(0, 1.999, len(y)))}
    )
    specs = [
        {
            "name": name,
            "assignments": {"table": "t", "unit": "u", "variant": name} | assignments,
            "metrics": {"y": {"mean": "y"}},
        }
        for name in ("one", "two")
    ]
    return undilute.analyze_all(specs, {"t": table})


ONE, TWO, NOISE = arms(8_000, seed=1), arms(8_000, seed=2), np.random.default_rng(0).lognormal(size=8_000)


@pytest.mark.parametrize(
    ("second", "y", "expected"),
    [
        (TWO, NOISE + (ONE == "control") + (TWO == "control"), set()),
        (TWO, NOISE + (ONE == "control") * (TWO == "control"), {"experiments_interact"}),
        (np.where(NOISE > 2, ONE, TWO), NOISE, {"assignments_dependent"}),
    ],
)
def test_experiments_that_share_units(second, y, expected):
    for result in overlapping(ONE, second, y):
        assert codes(result, "warning") == expected
        assert len(result.settings["shares_units_with"]) == 1


def test_two_ramps_do_not_depend_on_each_other():
    share = np.repeat([0.1, 0.5], 4_000)
    phases = [
        {"start": "2026-02-01", "split": {"control": 9, "treatment": 1}},
        {"start": "2026-02-02", "split": {"control": 1, "treatment": 1}},
    ]
    for result in overlapping(
        arms(8_000, share, 1), arms(8_000, share, 2), NOISE + 10 * share, time="at", phases=phases
    ):
        assert not codes(result, "warning")


def test_run_writes_what_it_can_under_safe_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"v": ONE, "y": NOISE}).to_csv("t.csv")
    names = ["../../<b>up</b>", "index", "Same", "same", "broken"]
    for place, name in enumerate(names):
        column = "z" if name == "broken" else "y"
        text = f'name = "{name}"\nmetrics.y.mean = "{column}"\n'
        text += 'assignments = { table = "t.csv", variant = "v" }'
        (tmp_path / f"{place}.toml").write_text(text)
    written = []
    for _ in range(2):
        assert CliRunner().invoke(main, ["run", ".", "--output", "out"]).exit_code == 2
        written.append(sorted(path.name for path in (tmp_path / "out").iterdir()))
    assert written[0] == written[1]
    assert sorted(undilute.load(path).name for path in tmp_path.glob("out/*.json")) == sorted(names[:4])
    index = (tmp_path / "out" / "index.html").read_text()
    assert (index.count("<a href"), "<b>" in index, "has no column" in index) == (4, False, True)
    (tmp_path / "out" / "index.html").write_text("mine")
    assert "left alone" in CliRunner().invoke(main, ["run", "0.toml", "--output", "out"]).output
    assert (tmp_path / "out" / "index.html").read_text() == "mine"
