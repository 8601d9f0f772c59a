"""Read an interleaving log and its outcomes, check them, and score each unit."""

import math
from dataclasses import dataclass

from undilute import limits, progress
from undilute.analysis import clocks, variants
from undilute.analysis.binding import any_row, identifier, open_table
from undilute.analysis.checks import spelled_p
from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing
from undilute.interleaving.serving import LOG_FORMAT
from undilute.records import CHECK_ALPHA, Finding, Severity
from undilute.spec.load import located
from undilute.spec.models import Assignments, Source
from undilute.spec.values import label_key
from undilute.sql import assigned
from undilute.sql.assigned import Period
from undilute.sql.interleaved import CREDITED, ITEMS, LOGGED, OUTCOMES, REQUESTS, SCORES, InterleavedPlan
from undilute.sql.logs import Log, cleaned
from undilute.sql.table import NUMERIC, Stage, Table, flag, group_by, nested, select
from undilute.stats.distributions import two_sided_p

_LOG_COLUMNS = dict.fromkeys(("unit", "item", "ranker", "request", "method", "team"), "labels")
_LOG_COLUMNS |= dict.fromkeys(("shown", "propensity", "format", "rank"), "numbers") | {"time": "times"}
# Past this share of items or outcomes, redraws could move the result.
_MANY_REDRAWN = 0.01


@dataclass(frozen=True)
class Scored:
    plan: InterleavedPlan
    rankers: list[str]
    designs: list[str]
    findings: list[Finding]


def score(
    engine: Engine,
    log: Source,
    outcomes: Source,
    outcome: str,
    control: str | None,
    prediction: str | None,
    ids: dict[str, str] | None = None,
) -> Scored:
    """`ids` says what the outcomes call `unit` and `item`."""
    ids = ids or {"unit": "unit", "item": "item"}
    progress.step("Reading the log")
    with located("log"):
        logged = open_table(engine, log, _LOG_COLUMNS | ({prediction: "numbers"} if prediction else {}))
    with located("outcomes"):
        gained = open_table(
            engine, outcomes, dict.fromkeys(ids.values(), "labels") | {outcome: "numbers", "time": "times"}
        )
        gained = _with_aliases(engine, gained, ids)
        _define_outcomes(engine, gained, logged, outcome)
    with located("log"):
        designs = _designs(engine, logged)
        rankers = _define_log(engine, logged, gained, control, prediction)
        timed = bool(logged.lookup("time") and gained.lookup("time"))
        plan = InterleavedPlan(len(rankers.labels), timed, designs == ["team_draft"], prediction is not None)
        if plan.drafted:
            logged.find("team")
        progress.step("Scoring each unit")
        findings = rankers.findings + _score(engine, plan)
    return Scored(plan, rankers.labels, designs, findings + _outcome_findings(engine, plan))


def _with_aliases(engine: Engine, table: Table, ids: dict[str, str]) -> Table:
    try:
        columns = {name: table.find(column) for name, column in ids.items()}
    except UndiluteError as error:
        raise UndiluteError(f"{error} Name the ids with `unit` and `item` (--unit, --item).") from None
    columns = {name: name for name in table.columns if name.strip().lower() not in ids} | columns
    listed = {engine.dialect.quote(name): engine.dialect.quote(column) for name, column in columns.items()}
    kinds = {name: table.columns[column] for name, column in columns.items()}
    return Table(f"({select(listed, f'{table.sql} AS source')})", table.name, kinds)


def _id(engine: Engine, table: Table, other: Table, name: str) -> str:
    column = table.find(name)
    return identifier(
        engine, table, column, {one.columns[found] for one in (table, other) if (found := one.lookup(name))}
    )


def _number(engine: Engine, table: Table, name: str) -> str:
    column = table.find(name)
    if table.columns[column] not in NUMERIC:
        raise UndiluteError(f"{name!r} holds neither numbers nor yes/no values.")
    return engine.dialect.as_double(cleaned(table, column, engine.dialect), table.columns[column])


def _define_outcomes(engine: Engine, table: Table, log: Table, outcome: str) -> None:
    columns = {"__buyer": _id(engine, table, log, "unit"), "__bought": _id(engine, table, log, "item")}
    columns["__value"] = _number(engine, table, outcome)
    if time := table.lookup("time"):
        clock = clocks.with_resolution(engine, table, clocks.read(engine, table, time, engine.setup.zone))
        columns["__at"] = clock.last(engine.dialect)
    if any_row(engine, table, f"NOT ({engine.dialect.finite(columns['__value'])})"):
        raise UndiluteError(f"{outcome!r} holds an infinite value. Fix or remove it.")
    engine.define(Stage(OUTCOMES, select(columns, f"{table.sql} AS source")))


def _designs(engine: Engine, table: Table) -> list[str]:
    if table.lookup("format") and any_row(
        engine, table, f"{_number(engine, table, 'format')} > {LOG_FORMAT}"
    ):
        raise UndiluteError("it is in a format from a later undilute. Upgrade to read it.")
    if not (column := table.lookup("method")):
        return []
    method = engine.dialect.quote(column)
    found = engine.fetch(
        f"SELECT DISTINCT {method} FROM {table.sql} AS source WHERE {method} IS NOT NULL LIMIT 100"
    )
    designs = sorted({label_key(str(name)) for (name,) in found})
    if "team_draft" in designs and len(designs) > 1:
        raise UndiluteError(
            f"it mixes {listing(designs)}. Team draft answers another question, so compare it apart."
        )
    return designs


def _define_log(
    engine: Engine, table: Table, outcomes: Table, control: str | None, prediction: str | None
) -> variants.Variants:
    dialect = engine.dialect
    time, team = table.lookup("time"), table.lookup("team")
    columns = {
        "__unit": _id(engine, table, outcomes, "unit"),
        "__item": _id(engine, table, outcomes, "item"),
        "__variant": cleaned(table, table.find("ranker"), dialect),
        "__request": _request(engine, table),
        "__shown": flag(f"{_number(engine, table, 'shown')} <> 0"),
        "__p": _number(engine, table, "propensity"),
        "__guess": f"COALESCE({_number(engine, table, prediction)}, 0)" if prediction else "0",
        "__start": clocks.read(engine, table, time, engine.setup.zone).start(dialect)
        if time
        else "CAST(NULL AS BIGINT)",
        "__rank": _number(engine, table, "rank") if table.lookup("rank") else "CAST(NULL AS INTEGER)",
        "__picker": dialect.as_text(cleaned(table, team, dialect), table.columns[team]) if team else "''",
    }
    log = Log("log", "_log", table, unit=columns["__unit"])
    engine.define(Stage(log.rows, select(columns, f"{table.sql} AS source")))
    _check_rows(engine, log.rows)
    spec = Assignments(table=table.name, variant="ranker", control=control)
    try:
        rankers = variants.read(engine, log, Period("UTC", None, None, None, None, None), spec, compared=True)
    except UndiluteError as error:
        raise UndiluteError(str(error).partition(": ")[2].replace("variant", "ranker")) from None
    limits.at_most(limits.RANKERS, len(rankers.labels), "rankers")
    bits = " ".join(f"WHEN {arm} THEN {1 << arm}" for arm in range(len(rankers.labels)))
    extra = {"*": "*", "__bit": f"CASE {assigned.arm(rankers.spellings, dialect)} {bits} END"}
    extra["__team"] = _team(engine, log.rows, rankers.labels) if team else "0"
    engine.define(
        Stage(LOGGED, select(extra, log.rows, f"WHERE __unit IS NOT NULL AND {extra['__bit']} IS NOT NULL"))
    )
    return rankers


def _team(engine: Engine, rows: str, rankers: list[str]) -> str:
    """The number of the ranker that picked the item, however the column spells its name."""
    arms = {label_key(name): arm for arm, name in enumerate(rankers)}
    found = engine.fetch(f"SELECT DISTINCT __picker FROM {rows} WHERE __picker IS NOT NULL LIMIT 1000")
    teams = {name: arms.get(label_key(name)) for (name,) in found}
    cases = " ".join(
        f"WHEN {engine.dialect.literal(name)} THEN {arm}" for name, arm in teams.items() if arm is not None
    )
    return f"CASE __picker {cases} END" if cases else "CAST(NULL AS INTEGER)"


def _request(engine: Engine, table: Table) -> str:
    column = table.lookup("request") or table.lookup("time")
    if column is None:
        return "0"
    request = cleaned(table, column, engine.dialect)
    if not any_row(engine, table, f"{request} IS NULL"):
        return request
    return f"COALESCE({engine.dialect.as_text(request, table.columns[column])}, '')"


def _check_rows(engine: Engine, rows: str) -> None:
    def found(condition: str) -> bool:
        return bool(engine.fetch(f"SELECT 1 FROM {rows} WHERE {condition} LIMIT 1"))

    if found("__item IS NULL OR __p IS NULL OR __p < 0 OR __p > 1.000001"):
        raise UndiluteError(
            "every row needs an item, and a propensity from 0 to 1. Log `records()` as it is."
        )
    if not found("__shown = 0") and found("__p < 0.999999"):
        raise UndiluteError(
            "it holds only the items that were shown. The unshown ones are the control group, "
            "so without them "
            "no causal effect can be had. Log every row of `records()`."
        )


def _score(engine: Engine, plan: InterleavedPlan) -> list[Finding]:
    engine.define(plan.items())
    engine.define(plan.requests())
    off = flag("ABS(__served - __expected) > 0.02 + 0.005 * __served")
    blind = flag(" + ".join(f"__blind{ranker}" for ranker in range(1, plan.rankers)) + " > 0")
    [(requests, units, contradicting, blinded, merged)] = engine.fetch(
        f"SELECT COUNT(*), COUNT(DISTINCT __whose), SUM({off}), SUM({blind}), SUM(__merged) FROM {REQUESTS}"
    )
    for stage in (plan.credited(repeated=requests > units), plan.gains(), plan.scores()):
        engine.define(stage)
    findings = _shown_rates(engine)
    if contradicting and not findings:
        message = (
            f"In {contradicting:,} of {requests:,} requests the items shown do not number the sum of the "
            "propensities. "
            "Rows were lost, or items were filtered after the draw; filter before it."
        )
        findings.append(Finding("propensity_mismatch", _severity(contradicting, requests), None, message))
    if merged:
        message = (
            f"{merged:,} of {requests:,} requests hold more items than ranks, so several share one id. That "
            "shrinks the effect. Give each of a unit's requests its own `request` in `records()`."
        )
        findings.append(Finding("merged_requests", _severity(merged, requests), None, message))
    if blinded and not plan.drafted:
        message = (
            f"{blinded:,} of {requests:,} requests hold an unshared item that was certain to be shown or "
            "hidden, and are "
            "left out. Serve fewer items than the lists hold together."
        )
        findings.append(Finding("certain_items", "warning", None, message))
    return findings


def _severity(affected: int, requests: int) -> Severity:
    return "invalid" if affected > 0.01 * requests else "warning"


def _rates(engine: Engine, *, by_unit: bool) -> tuple[float, list[float]]:
    """The p-value of the kind of item whose shown rate is most off, and its items, shown and expected."""
    kind = {"__rankers": "__rankers", "__tenth": "CEIL(__p * 10)"}
    sums = {
        "listed": "COUNT(*)",
        "shown": "SUM(__shown)",
        "expected": "SUM(__p)",
        "noise": "SUM(__p * (1 - __p))",
    }
    grouped = select(kind | sums, CREDITED, group_by([*kind.values(), *["__unit"] * by_unit]))
    squares = "SUM((shown - expected) * (shown - expected))" if by_unit else "0"
    cells = engine.fetch(
        f"SELECT SUM(listed), SUM(shown), SUM(expected), GREATEST(SUM(noise), {squares}) "
        f"FROM {nested(grouped, 'kinds')} GROUP BY __rankers, __tenth"
    )
    rates = [[float(value) for value in cell] for cell in cells]
    # Bernstein's allowance for the skew of small counts keeps a rare draw from raising the alarm.
    scores = [
        abs(shown - expected) / math.sqrt(variance + abs(shown - expected) / 3 + 0.1)
        for _, shown, expected, variance in rates
    ]
    return two_sided_p(max(scores)) * len(scores), rates[scores.index(max(scores))][:3]


def _shown_rates(engine: Engine) -> list[Finding]:
    """Among items with the same rankers and about the same propensity, is that share shown?"""
    # A unit's requests share a seed and so are not independent, which is worth a query only on an alarm.
    for by_unit in (False, True):
        p, (items, shown, expected) = _rates(engine, by_unit=by_unit)
        if p >= CHECK_ALPHA:
            return []
    message = (
        f"Of {items:,.0f} items with a propensity of {expected / items:.1%}, "
        f"{shown / items:.1%} were shown ({spelled_p(p)}). "
        "The service is not showing what it drew, rows are missing, or units share a seed."
    )
    return [Finding("propensity_mismatch", "invalid", None, message)]


def _outcome_findings(engine: Engine, plan: InterleavedPlan) -> list[Finding]:
    sums = ", ".join(
        f"SUM({name})" for name in ("items", "matched", "early", "redrawn", "harmed", "gained", "harmed_gain")
    )
    items, matched, early, redrawn, harmed, gained, harmed_gain = map(
        float, engine.fetch(f"SELECT {sums} FROM {SCORES}")[0]
    )
    if not matched:
        raise UndiluteError(_no_match(engine, plan))
    [(missing,)] = engine.fetch(
        f"SELECT COUNT(*) FROM {OUTCOMES} WHERE __value IS NULL OR __buyer IS NULL OR __bought IS NULL"
        + " OR __at IS NULL" * plan.timed
    )
    message = f"{missing:,} rows of outcomes lack a unit, an item, a value or a time, and count as 0."
    findings = [Finding("missing_values", "info", None, message)] if missing else []
    if early:
        message = (
            f"{early:,.0f} of {early + matched:,.0f} outcomes of listed items come before the listing, "
            "and do not count. If that is a surprise, check `timezone`: times without a zone were read as "
            f"{engine.setup.zone}."
        )
        findings.append(Finding("early_outcomes", "info", None, message))
    if redrawn:
        biased = not plan.drafted and (harmed > _MANY_REDRAWN * items or harmed_gain > _MANY_REDRAWN * gained)
        message = (
            f"{redrawn / items:.1%} of units' items were drawn again in a later request, "
            "with another result or for "
            "another ranker. "
            f"{'That biases the comparison' if biased else 'That is unlikely to move the comparison'}: "
            "an item "
            "hidden today and shown tomorrow is no control. Seed by unit, "
            "and keep each unit's lists fixed for the test."
        )
        findings.append(Finding("redrawn_items", "invalid" if biased else "warning", None, message))
    return findings


def _no_match(engine: Engine, plan: InterleavedPlan) -> str:
    theirs, ours = (
        listing(
            f"{unit}, {item}"
            for unit, item in engine.fetch(f"SELECT {columns} FROM {table} ORDER BY 1, 2 LIMIT 3")
        )
        for columns, table in (("__buyer, __bought", OUTCOMES), ("__unit, __item", ITEMS))
    )
    later = " after it was listed. Check the times too" if plan.timed else ""
    return (
        f"No outcome is for an item in its unit's lists{later}. "
        f"Outcomes' units and items look like {theirs}; the log's like {ours}."
    )
