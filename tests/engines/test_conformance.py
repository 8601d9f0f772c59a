"""Every engine gives DuckDB's answers."""

import re
from collections import Counter

import pytest
import sqlglot
from conformance import SPECS, TABLES, answers
from servers import PASSWORD, SERVERS, of_few_units, on
from support import METRICS, assert_same, assert_same_effects, row, spec_of, use_kernel, with_history

import undilute
from undilute import UndiluteError
from undilute.engines.connecting import dialect_named
from undilute.engines.remote import Remote

SQL_KEYS = "query", "where", "distinct"


def in_dialect(spec, dialect):
    """Specs are written for DuckDB. BigQuery has no %, for one."""
    if not isinstance(spec, dict):
        return spec
    return {
        key: sqlglot.transpile(value, "duckdb", dialect)[0]
        if key in SQL_KEYS and dialect == "bigquery"
        else in_dialect(value, dialect)
        for key, value in spec.items()
    }


@pytest.fixture
def scans(server, monkeypatch):
    """How often each table is read. LIMIT 0 and DESCRIBE read nothing."""
    counts, dialect = Counter(), dialect_named(server.dialect)
    names = {name: rf"FROM ({re.escape(dialect.qualified(name))}|{name})(?![\w.])" for name in TABLES}
    complete = Remote._complete

    def count(sql):
        if "LIMIT 0" not in sql:
            counts.update(name for name, pattern in names.items() for _ in re.findall(pattern, sql))

    for engine in Remote.__subclasses__():
        for method in ("fetch", "store"):
            original = getattr(engine, method)

            def counted(self, sql, *inputs, original=original, **more):
                count(complete(self, sql, inputs))
                return original(self, sql, *inputs, **more)

            monkeypatch.setattr(engine, method, counted)
    return counts


@on()
@pytest.mark.parametrize("name", SPECS)
def test_analyses_agree_and_scan_each_source_at_most_twice(server, name, scans):
    found = undilute.analyze(in_dialect(SPECS[name], server.dialect), engine=server.engine)
    assert_same(answers(found), answers(undilute.analyze(SPECS[name], server.tables)))
    assert all(effect.se for effect in found.effects if effect.headline and effect.segment is None)
    assert name != "whales" or server.dialect == "bigquery" or row(found, "raw").tail_aware
    assert PASSWORD not in found.to_json()
    assert max(scans.values(), default=0) <= 2
    assert scans or server.dialect in ("duckdb", "spark")


@pytest.mark.parametrize("name", SPECS)
def test_the_kernel_agrees(name, monkeypatch):
    expected = undilute.analyze(SPECS[name], TABLES)
    folds = use_kernel(monkeypatch)
    assert_same(answers(undilute.analyze(SPECS[name], TABLES)), answers(expected))
    assert bool(folds) == (name not in ("sessions of another source", "many units", "one table", "totals"))


@on()
@pytest.mark.parametrize(("log", "prediction"), [("log", "prediction"), ("drafted", None), ("pairs", None)])
def test_comparisons_agree(server, log, prediction, scans):
    found, expected = (
        undilute.compare(log, "outcomes", "bought", "old", prediction, **where)
        for where in ({"engine": server.engine}, {"tables": server.tables})
    )
    assert_same(answers(found), answers(expected))
    assert max(scans.values(), default=0) <= 2


REHEARSED = with_history(spec_of({"sum": METRICS["sum"]}))


def rehearsal(**where):
    calibration = undilute.calibrate(REHEARSED, lift=0.2, splits=500, **where).calibration
    return calibration[-1].spread, undilute.plan(REHEARSED, lift=0.2, **where).plan[-1].units


@pytest.fixture(scope="session")
def rehearsed():
    return rehearsal(tables=TABLES)


@on(*(name for name in SERVERS if name != "bigquery"))  # whose stand-in holds too few units
def test_calibration_and_plans_agree_within_their_simulation(server, rehearsed):
    assert rehearsal(engine=server.engine) == pytest.approx(rehearsed, rel=0.2)
    unassigned = REHEARSED | {"assignments": REHEARSED["assignments"] | {"table": "not_yet"}}
    assert undilute.plan(unassigned, lift=0.2, engine=server.engine).plan[0].units


@on()
def test_explained_sql_runs_on_its_engine(server):
    spec = with_history(spec_of({"sessions": METRICS["sessions"]}, trigger={"events": "e", "when": "fired"}))
    units = list(undilute.analyze(spec, server.tables).units.values())
    for sql in (
        undilute.explain(spec, server.tables, dialect=server.dialect),
        undilute.explain(spec, engine=server.engine),
    ):
        assert [found[2] for found in server.query(sql.rstrip(";"))] == units


@on()
def test_errors_are_ours_and_hold_no_password(server):
    for change in (
        {"assignments": {"table": "nowhere", "variant": "v", "unit": "u"}},
        {"metrics": {"m": {"events": "e", "sum": "no_such_function(amount)"}}},
    ):
        with pytest.raises(UndiluteError, match=r"(?i)nowhere|no_such_function") as raised:
            undilute.analyze(spec_of() | change, engine=server.engine)
        assert PASSWORD not in str(raised.value)


@on()
def test_known_answers_are_right(server):
    assert len(undilute.check_engine(server.engine)) > 40


@pytest.mark.parametrize("name", ["session scope", "further kinds"])
def test_the_order_of_tied_units_changes_no_interval(name):
    tables = {key: of_few_units(table) for key, table in TABLES.items()}
    backwards = {key: table[::-1] for key, table in tables.items()}
    assert_same_effects(*(undilute.analyze(SPECS[name], one) for one in (tables, backwards)))
