"""Read an interleaving log and its outcomes, and score each unit."""

import re
from dataclasses import dataclass, replace

from undilute import limits, progress
from undilute.checks import assignments, events
from undilute.comparison import log_checks
from undilute.comparison.stages import InterleavedPlan
from undilute.engines.base import Engine
from undilute.engines.sql import Stage, flag, select
from undilute.errors import UndiluteError, listing
from undilute.interleaving.serving import LOG_FORMAT
from undilute.metrics.windows import Span
from undilute.records import Finding
from undilute.sources import activity, clocks, ids, variants
from undilute.sources.activity import Activity
from undilute.sources.clocks import Clock
from undilute.sources.ids import IdColumn
from undilute.sources.opening import with_roles
from undilute.sources.tables import NUMERIC, Role, Table, cleaned
from undilute.sources.variants import Variants
from undilute.spec.load import located
from undilute.spec.models import Assignments, Source
from undilute.spec.values import DAY, SECOND, label_key
from undilute.units import ending
from undilute.units.ending import Ending, Logged

_REQUIRED = "unit", "item", "ranker", "shown", "propensity"
_LOG_COLUMNS: dict[str, Role] = {
    **dict.fromkeys(("unit", "item", "ranker", "request", "method", "team"), "label"),
    **dict.fromkeys(("shown", "propensity", "format", "rank"), "number"),
    "time": "time",
}
# Only names for when the outcome itself happened: refunded_at or release_date would drop true outcomes.
_TIME_NAME = re.compile(
    r"((event|order|purchase|click|transaction|created|occurred|happened|bought)(e?d)?[ _]?)?"
    r"(at|ts|time|timestamp|datetime|date)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Request:
    log: Source
    outcomes: Source
    outcome: str
    control: str | None
    prediction: str | None
    names: dict[str, str]  # what the outcomes call `unit`, `item` and perhaps `time`
    span: Span
    better: str = "higher"
    alpha: float = 0.05
    sequential: bool = False


@dataclass(frozen=True)
class Scored:
    plan: InterleavedPlan
    rankers: list[str]
    designs: list[str]
    amounts: bool  # the outcomes are not all yes or no
    findings: list[Finding]
    ending: Ending
    first_served: int | None


def score(engine: Engine, request: Request) -> Scored:
    names, outcome, findings = request.names, request.outcome, []
    progress.step("Reading the log")
    with located("log"):
        predicted: dict[str, Role] = {request.prediction: "number"} if request.prediction else {}
        log = engine.open(request.log, [*_LOG_COLUMNS, *predicted])
        log = with_roles(engine, log, request.log, _LOG_COLUMNS | predicted, [*_REQUIRED, *predicted])
        if placeholders := ids.placeholders(engine, IdColumn(log, log.find("unit")), sentinels=False):
            log = ids.without(log, placeholders)
            findings.append(events.placeholder_ids(placeholders, "the log", "unit"))
    with located("outcomes"):
        found = engine.open(request.outcomes, [*names.values(), outcome])
        if (log.lookup("time") or request.span.stop is not None) and "time" not in names:
            names = names | _time_of(found, [*names.values(), outcome])
        gained = _read_outcomes(engine, found, request.outcomes, outcome, names)
        clock, active = _clock(engine, gained, request)
        outcomes = _outcomes(engine, gained, log, clock, request)
    with located("log"):
        designs = _designs(engine, log)
        logged, rankers = _logged(engine, log, gained, request)
        timed, drafted = bool(log.lookup("time") and clock), designs == ["team_draft"]
        plan = InterleavedPlan(engine, logged, outcomes, len(rankers.labels), timed, drafted, bool(predicted))
        if drafted:
            log.find("team")
    progress.step("Scoring each unit")
    findings += [*assignments.labels(rankers), *log_checks.request_findings(plan)]
    findings += log_checks.outcome_findings(
        plan, names.get("time"), max(clock.doubted, default=DAY) if clock else DAY
    )
    if log.lookup("time") and not timed:
        findings.append(events.untimed_events("The table of outcomes", "Name it with --time."))
    sources = [Logged("The table of outcomes", active, request.outcomes.through, decides=True)]
    first = None
    if timed:  # the log shows how long the experiment ran
        served = clocks.as_stored(engine, log, log.find("time"), request.span.zone)
        listings = activity.read(engine, log, served)
        sources.append(Logged("The log", listings, None, decides=False))
        first = int(listings.starts[0]) if len(listings.starts) else None
    end = ending.find(sources, request.span)
    return Scored(
        plan, rankers.labels, designs, engine.any_row(gained, "__value NOT IN (0, 1)"), findings, end, first
    )


def _time_of(table: Table, taken: list[str]) -> dict[str, str]:
    """Without their time, purchases from before the test would count as outcomes."""
    others = [name for name in table.columns if name not in map(table.lookup, taken)]
    found = [name for name in others if name == table.lookup("time")]
    found = found or [name for name in others if _TIME_NAME.fullmatch(name.strip())]
    if len(found) > 1:
        raise UndiluteError(f"say which of {listing(found)} is the outcome's time, with `time` (--time).")
    return {"time": found[0]} if found else {}


def _read_outcomes(
    engine: Engine, table: Table, source: Source, outcome: str, names: dict[str, str]
) -> Table:
    """With its ids and time under the log's names, and the outcome as the number `__value`."""
    for role, name in names.items():
        try:
            table.find(name)
        except UndiluteError as error:
            raise UndiluteError(f"{error} Name it with `{role}` (--{role}).") from None
    roles: dict[str, Role] = {name: "time" if key == "time" else "label" for key, name in names.items()}
    table = with_roles(engine, table, source, {**roles, outcome: "number"}, [outcome])
    columns = {role: table.find(name) for role, name in names.items()}
    listed = {engine.dialect.quote(name): engine.dialect.quote(column) for name, column in columns.items()}
    kinds = {name: table.columns[column] for name, column in columns.items()}
    listed["__value"] = _number(engine, table, outcome)
    return Table(f"({select(listed, f'{table.sql} AS _source')})", table.name, kinds)


def _id(engine: Engine, table: Table, both: list[Table], name: str) -> str:
    return ids.identifier(
        engine, IdColumn(table, table.find(name)), [IdColumn(one, one.find(name)) for one in both]
    )


def _number(engine: Engine, table: Table, name: str) -> str:
    column = table.find(name)
    if table.columns[column] not in NUMERIC:
        raise UndiluteError(f"{name!r} holds neither numbers nor yes/no values.")
    return engine.dialect.as_double(cleaned(table, column, engine.dialect), table.columns[column])


def _clock(engine: Engine, table: Table, request: Request) -> tuple[Clock | None, Activity | None]:
    if not table.lookup("time"):
        return None, None
    clock = clocks.as_stored(engine, table, "time", request.span.zone)
    active = activity.read(engine, table, clock)
    clock = clocks.resolved(engine, table, clock, active, request.outcomes.resolution)
    return active.doubting(clock, SECOND), active


def _in_time(moment: str | None, span: Span) -> str:
    return f"WHERE COALESCE({moment} < {span.stop}, TRUE)" if moment and span.stop is not None else ""


def _outcomes(engine: Engine, table: Table, log: Table, clock: Clock | None, request: Request) -> Stage:
    if engine.any_row(table, f"NOT ({engine.dialect.finite('__value')})"):
        raise UndiluteError(f"{request.outcome!r} holds an infinite value. Fix or remove it.")
    columns = {
        "__buyer": _id(engine, table, [log, table], "unit"),
        "__bought": _id(engine, table, [log, table], "item"),
    }
    columns |= {"__at": clock.last(engine.dialect), "__latest": clock.latest(engine.dialect)} if clock else {}
    sql = select(
        columns | {"__value": "__value"},
        f"{table.sql} AS _source",
        _in_time(columns.get("__at"), request.span),
    )
    return Stage("_outcomes", "The rows of outcomes.", sql)


def _designs(engine: Engine, table: Table) -> list[str]:
    if table.lookup("format") and engine.any_row(table, f"{_number(engine, table, 'format')} > {LOG_FORMAT}"):
        raise UndiluteError("it is in a format from a later undilute. Upgrade to read it.")
    if not (column := table.lookup("method")):
        return []
    method = engine.dialect.quote(column)
    found = engine.fetch(
        f"SELECT DISTINCT {method} FROM {table.sql} AS _source WHERE {method} IS NOT NULL LIMIT 100"
    )
    designs = sorted({label_key(str(name)) for (name,) in found})
    if "team_draft" in designs and len(designs) > 1:
        raise UndiluteError(
            f"it mixes {listing(designs)}. Team draft answers another question, so compare it apart."
        )
    return designs


def _logged(engine: Engine, table: Table, outcomes: Table, request: Request) -> tuple[Stage, Variants]:
    dialect, prediction = engine.dialect, request.prediction
    time, team = table.lookup("time"), table.lookup("team")
    columns = {
        "__unit": _id(engine, table, [table, outcomes], "unit"),
        "__item": _id(engine, table, [table, outcomes], "item"),
        "__variant": cleaned(table, table.find("ranker"), dialect),
        "__request": _request(engine, table),
        "__shown": flag(f"{_number(engine, table, 'shown')} <> 0"),
        "__p": _number(engine, table, "propensity"),
        "__start": clocks.as_stored(engine, table, time, request.span.zone).start(dialect)
        if time
        else f"CAST(NULL AS {dialect.bigint})",
        "__rank": _number(engine, table, "rank") if table.lookup("rank") else dialect.as_double("NULL"),
    }
    if prediction:
        columns["__guess"] = f"COALESCE({_number(engine, table, prediction)}, 0)"
    if team:
        columns["__picker"] = dialect.as_text(cleaned(table, team, dialect), table.columns[team])
    sql = select(columns, f"{table.sql} AS _source", _in_time(columns["__start"], request.span))
    rows = Stage("_log_rows", "The rows of the log.", sql)
    log_checks.check_rows(engine, rows)
    by_key, unusable = variants.count(engine, rows, "TRUE", "__unit IS NOT NULL", "ranker", "ranker")
    if len(by_key) < 2:
        raise UndiluteError(f"{table.name} has rows of {listing(by_key)} only. A test needs two rankers.")
    rankers = variants.arrange(by_key, Assignments(table=table.name, control=request.control))
    limits.at_most(limits.RANKERS, len(rankers.labels), "rankers")
    bits = " ".join(f"WHEN {arm} THEN {1 << arm}" for arm in range(len(rankers.labels)))
    extra = {"*": "*", "__bit": f"CASE {rankers.arm(dialect)} {bits} END"}
    if team:
        extra["__team"] = _team(engine, rows, rankers.labels)
    sql = select(extra, rows, f"WHERE __unit IS NOT NULL AND {extra['__bit']} IS NOT NULL")
    return Stage("_logged", "Each ranker is a bit.", sql, (rows,)), replace(rankers, unusable=unusable)


def _team(engine: Engine, rows: Stage, rankers: list[str]) -> str:
    """The number of the ranker that picked the item, however the column spells its name."""
    arms = {label_key(name): arm for arm, name in enumerate(rankers)}
    found = engine.fetch(f"SELECT DISTINCT __picker FROM {rows} WHERE __picker IS NOT NULL LIMIT 1000", rows)
    teams = {name: arms.get(label_key(name)) for (name,) in found}
    cases = " ".join(
        f"WHEN {engine.dialect.literal(name)} THEN {arm}" for name, arm in teams.items() if arm is not None
    )
    return f"CASE __picker {cases} END" if cases else f"CAST(NULL AS {engine.dialect.integer})"


def _request(engine: Engine, table: Table) -> str:
    column = table.lookup("request") or table.lookup("time")
    if column is None:
        return "0"
    request = cleaned(table, column, engine.dialect)
    if not engine.any_row(table, f"{request} IS NULL"):
        return request
    return f"COALESCE({engine.dialect.as_text(request, table.columns[column])}, '')"
