"""Read an interleaving log and its outcomes, and score each unit."""

import re
from dataclasses import dataclass, replace

from undilute import limits, progress
from undilute.analysis import log_checks, variants
from undilute.analysis.binding import open_table, with_roles
from undilute.checks import ending
from undilute.checks.ending import Ending, Logged
from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing
from undilute.interleaving.serving import LOG_FORMAT
from undilute.records import Finding
from undilute.sources import activity, clocks, ids
from undilute.sources.activity import Activity
from undilute.sources.ids import IdColumn
from undilute.spec.load import located
from undilute.spec.models import Assignments, Source
from undilute.spec.values import SECOND, label_key
from undilute.sql import assigned
from undilute.sql.assigned import Period
from undilute.sql.interleaved import LOGGED, OUTCOMES, REQUESTS, InterleavedPlan
from undilute.sql.logs import Log, cleaned
from undilute.sql.table import NUMERIC, Role, Stage, Table, flag, select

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
class Scored:
    plan: InterleavedPlan
    rankers: list[str]
    designs: list[str]
    amounts: bool  # the outcomes are not all yes or no
    findings: list[Finding]
    ending: Ending


def score(
    engine: Engine,
    log: Source,
    outcomes: Source,
    outcome: str,
    control: str | None,
    prediction: str | None,
    names: dict[str, str] | None = None,
    period: Period = Period("UTC"),  # noqa: B008
) -> Scored:
    """`names` says what the outcomes call `unit`, `item` and perhaps `time`."""
    names = names or {"unit": "unit", "item": "item"}
    progress.step("Reading the log")
    with located("log"):
        predicted: dict[str, Role] = {prediction: "number"} if prediction else {}
        logged = open_table(engine, log, _LOG_COLUMNS | predicted, [*_REQUIRED, *predicted])
        findings = []
        if placeholders := ids.placeholders(engine, IdColumn(logged, logged.find("unit")), sentinels=False):
            logged = ids.without(logged, placeholders)
            findings.append(placeholders.finding("the log", "are left out"))
    with located("outcomes"):
        found = engine.open(outcomes, [*names.values(), outcome])
        if (logged.lookup("time") or period.stop is not None) and "time" not in names:
            names = names | _time_of(found, [*names.values(), outcome])
        gained = _read_outcomes(engine, found, outcomes, outcome, names)
        active = _define_outcomes(engine, gained, logged, outcomes, outcome, period)
    with located("log"):
        designs = _designs(engine, logged)
        rankers = _define_log(engine, logged, gained, control, prediction, period)
        timed = bool(logged.lookup("time") and gained.lookup("time"))
        plan = InterleavedPlan(len(rankers.labels), timed, designs == ["team_draft"], prediction is not None)
        if plan.drafted:
            logged.find("team")
        progress.step("Scoring each unit")
        _define_scores(engine, plan)
    findings += log_checks.request_findings(engine, plan)
    findings += log_checks.outcome_findings(engine, plan, names.get("time"))
    if logged.lookup("time") and not timed:
        message = "The outcomes have no time, so those from before the test count too. Name it with --time."
        findings.append(Finding("untimed_events", "info", None, message))
    amounts = engine.any_row(gained, "__value NOT IN (0, 1)")
    end = ending.find([Logged("The table of outcomes", active, outcomes.through, decides=True)], period)
    return Scored(plan, rankers.labels, designs, amounts, rankers.findings + findings, end)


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
    return Table(f"({select(listed, f'{table.sql} AS source')})", table.name, kinds)


def _id(engine: Engine, table: Table, both: list[Table], name: str) -> str:
    return ids.identifier(
        engine, IdColumn(table, table.find(name)), [IdColumn(one, one.find(name)) for one in both]
    )


def _number(engine: Engine, table: Table, name: str) -> str:
    column = table.find(name)
    if table.columns[column] not in NUMERIC:
        raise UndiluteError(f"{name!r} holds neither numbers nor yes/no values.")
    return engine.dialect.as_double(cleaned(table, column, engine.dialect), table.columns[column])


def _define_outcomes(
    engine: Engine, table: Table, log: Table, source: Source, outcome: str, period: Period
) -> Activity | None:
    columns = {
        "__buyer": _id(engine, table, [log, table], "unit"),
        "__bought": _id(engine, table, [log, table], "item"),
    }
    columns["__value"], active, in_time = "__value", None, ""
    if time := table.lookup("time"):
        clock = clocks.with_tick(
            engine, table, clocks.read(engine, table, time, period.zone, source.resolution)
        )
        active = activity.read(engine, table, clock, SECOND)
        if not (clock.daily or clock.declared):
            clock = replace(
                clock, doubted=tuple(one for one in active.doubted_steps(clock.tick) if one > SECOND)
            )
        columns |= {"__at": clock.last(engine.dialect), "__latest": clock.latest(engine.dialect)}
        in_time = "" if period.stop is None else f"WHERE COALESCE({columns['__at']} < {period.stop}, TRUE)"
    if engine.any_row(table, f"NOT ({engine.dialect.finite('__value')})"):
        raise UndiluteError(f"{outcome!r} holds an infinite value. Fix or remove it.")
    engine.define(Stage(OUTCOMES, select(columns, f"{table.sql} AS source", in_time)))
    return active


def _designs(engine: Engine, table: Table) -> list[str]:
    if table.lookup("format") and engine.any_row(table, f"{_number(engine, table, 'format')} > {LOG_FORMAT}"):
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
    engine: Engine, table: Table, outcomes: Table, control: str | None, prediction: str | None, period: Period
) -> variants.Variants:
    dialect = engine.dialect
    time, team = table.lookup("time"), table.lookup("team")
    columns = {
        "__unit": _id(engine, table, [table, outcomes], "unit"),
        "__item": _id(engine, table, [table, outcomes], "item"),
        "__variant": cleaned(table, table.find("ranker"), dialect),
        "__request": _request(engine, table),
        "__shown": flag(f"{_number(engine, table, 'shown')} <> 0"),
        "__p": _number(engine, table, "propensity"),
        "__start": clocks.as_stored(engine, table, time, engine.setup.zone).start(dialect)
        if time
        else "CAST(NULL AS BIGINT)",
        "__rank": _number(engine, table, "rank") if table.lookup("rank") else "CAST(NULL AS INTEGER)",
    }
    if prediction:
        columns["__guess"] = f"COALESCE({_number(engine, table, prediction)}, 0)"
    if team:
        columns["__picker"] = dialect.as_text(cleaned(table, team, dialect), table.columns[team])
    log = Log("log", "_log", table, unit=columns["__unit"])
    in_time = "" if period.stop is None else f"WHERE COALESCE({columns['__start']} < {period.stop}, TRUE)"
    engine.define(Stage(log.rows, select(columns, f"{table.sql} AS source", in_time)))
    log_checks.check_rows(engine, log.rows)
    spec = Assignments(table=table.name, variant="ranker", control=control)
    try:
        rankers = variants.read(engine, log, Period(period.zone), spec, compared=True)
    except UndiluteError as error:
        raise UndiluteError(str(error).partition(": ")[2]) from None
    limits.at_most(limits.RANKERS, len(rankers.labels), "rankers")
    bits = " ".join(f"WHEN {arm} THEN {1 << arm}" for arm in range(len(rankers.labels)))
    extra = {"*": "*", "__bit": f"CASE {assigned.arm(rankers.spellings, dialect)} {bits} END"}
    if team:
        extra["__team"] = _team(engine, log.rows, rankers.labels)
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
    if not engine.any_row(table, f"{request} IS NULL"):
        return request
    return f"COALESCE({engine.dialect.as_text(request, table.columns[column])}, '')"


def _define_scores(engine: Engine, plan: InterleavedPlan) -> None:
    engine.define(plan.items())
    engine.define(plan.requests())
    [(requests, units)] = engine.fetch(f"SELECT COUNT(*), COUNT(DISTINCT __whose) FROM {REQUESTS}")
    for stage in (plan.credited(repeated=requests > units), plan.gains(), plan.scores()):
        engine.define(stage)
