"""The variants: their labels as the data spells them, which is control, and the planned split."""

from dataclasses import dataclass

import numpy as np

from undilute import limits
from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing, suggestion
from undilute.records import Finding
from undilute.spec.models import Assignments, Experiment
from undilute.spec.values import label, label_key
from undilute.sql import assigned
from undilute.sql.assigned import Period
from undilute.sql.logs import Log
from undilute.stats.moments import Array

# Past this share, leaving units out or in their first variant can move the result.
MANY_UNITS = 0.01
_HANDFUL = 5
_Spellings = dict[str, dict[object, int]]  # the usable rows of each spelling, by the label's key


@dataclass(frozen=True)
class Variants:
    """Control comes first."""

    labels: list[str]
    spellings: list[list[object]]
    rows: Array  # usable rows of the assignments
    planned: Array  # phase × arm
    findings: list[Finding]


def read(engine: Engine, log: Log, period: Period, spec: Assignments, *, compared: bool) -> Variants:
    """`compared` is off where the variants only have to be told apart, as in A/A tests."""
    by_key, findings = _spellings(engine, log, period, spec)
    shown = {key: label(max(spellings, key=spellings.__getitem__)) for key, spellings in by_key.items()}
    declared = bool(spec.splits) and len(shown) > 1
    if declared:  # a split that names other labels says more than a missing control
        shown, strays = _as_planned(spec, shown, by_key)
        findings += strays
    if len(shown) < (2 if compared else 1):
        raise UndiluteError(_too_few(log, period, shown))
    control = _control(spec, shown) if len(shown) > 1 else next(iter(shown))
    keys = [control, *sorted(key for key in shown if key != control)]
    planned = (
        _shares(spec.splits, keys) if declared else np.full((len(spec.splits) or 1, len(keys)), 1 / len(keys))
    )
    spellings = [by_key.get(key, {}) for key in keys]
    findings += [_merged(same) for same in spellings if len(same) > 1]
    rows = np.array([sum(same.values()) for same in spellings])
    return Variants([shown[key] for key in keys], list(map(list, spellings)), rows, planned, findings)


def _spellings(
    engine: Engine, log: Log, period: Period, spec: Assignments
) -> tuple[_Spellings, list[Finding]]:
    has_unit = "__unit IS NOT NULL" if log.unit else "TRUE"
    has_time = "__start IS NOT NULL" if log.clock else "TRUE"
    most = 10 * limits.VARIANTS
    counts = engine.fetch(
        f"SELECT __variant, COUNT(*), COUNT(CASE WHEN {has_unit} AND {has_time} THEN 1 END)\n"
        f"FROM {log.rows} WHERE {assigned.in_time(log, period)} GROUP BY __variant LIMIT {most + 1}"
    )
    by_key: _Spellings = {}
    for value, _, usable in sorted(counts, key=lambda row: str(row[0])):
        if value is not None and label(value) and usable:
            by_key.setdefault(label_key(label(value)), {})[value] = usable
    advice = f"Is {spec.variant!r} the column of {_noun(log)}s, and not an id?"
    limits.at_most(
        limits.VARIANTS, len(counts) if len(counts) > most else len(by_key), f"{_noun(log)}s", advice
    )
    unusable = sum(row[1] for row in counts) - sum(sum(same.values()) for same in by_key.values())
    message = (
        f"{unusable:,} rows of the assignments lack a unit, a variant or a time, and are left out. "
        "If they are not random, fix the logging."
    )
    return by_key, [Finding("unusable_assignments", "warning", None, message)] if unusable else []


def _as_planned(
    spec: Assignments, shown: dict[str, str], by_key: _Spellings
) -> tuple[dict[str, str], list[Finding]]:
    """The labels that have a share. In a ramp, an arm may have no units yet."""
    planned = {label_key(name): name for split in spec.splits for name, share in split.items() if share}
    key = "phases" if spec.phases else "split"
    expected = {label_key(name) for name, share in spec.splits[0].items() if share}
    if expected - shown.keys() or any(len(set(map(label_key, split))) < len(split) for split in spec.splits):
        raise UndiluteError(
            f"assignments.{key}: the spec names {listing(planned.values())}, but the data has "
            f"{listing(shown.values())}. Give each of the data's variants one share."
        )
    rows = {key: sum(same.values()) for key, same in by_key.items()}
    strays = [key for key in shown if key not in planned]
    count, labels = sum(rows[key] for key in strays), listing(shown[key] for key in strays)
    if is_many(count, sum(rows.values())):
        raise UndiluteError(
            f"assignments.{key}: {count:,} rows are in {labels}, which it gives no share. Give them theirs "
            "or, if they are no part of this experiment, leave them out with `where`."
        )
    message = (
        f"{count:,} rows of the assignments are in {labels}, which the plan gives no share, and are left out."
    )
    kept = {key: shown.get(key, name) for key, name in planned.items()}
    return kept, [Finding("unplanned_units", "info", None, message)] if strays else []


def is_many(count: int, whole: int) -> bool:
    return count > max(MANY_UNITS * whole, _HANDFUL)


def _shares(splits: list[dict[str, float]], keys: list[str]) -> Array:
    by_key = [{label_key(name): share for name, share in split.items()} for split in splits]
    sizes = np.array([[split.get(key, 0.0) for key in keys] for split in by_key])
    return np.asarray(sizes / sizes.sum(1, keepdims=True))


def planned_pair(experiment: Experiment, arms: int = 2) -> Array:
    """Control's and the smallest variant's shares of each phase's units. Without a plan, `arms` are equal."""
    spec = experiment.assignments
    if spec is None or not spec.splits:
        return np.full((1, 2), 1 / max(arms, 2))
    shown = {label_key(name): name for split in spec.splits for name, share in split.items() if share}
    control = _control(spec, shown)
    shares = _shares(spec.splits, [control, *(key for key in shown if key != control)])
    return shares[:, [0, 1 + int(shares[:, 1:].sum(0).argmin())]]


def _noun(log: Log) -> str:
    return "variant" if log.is_assignments else "ranker"


def _too_few(log: Log, period: Period, shown: dict[str, str]) -> str:
    when = " before the window's end or `as_of`" if log.clock and period.stop is not None else ""
    noun = _noun(log)
    if not shown:
        return f"assignments: {log.table.name} has no row with a unit and a {noun}{when}."
    labels = listing(shown.values())
    return f"assignments.variant: every unit assigned{when} is in {labels}. A test needs two {noun}s."


def _control(spec: Assignments, shown: dict[str, str]) -> str:
    labels = list(shown.values())
    if (control := spec.control_among(labels)) is not None:
        return label_key(control)
    if spec.control is None:
        raise UndiluteError(
            f"assignments.control: say which of {listing(labels)} is control, with `control` or --control."
        )
    named = f" The split names {listing(spec.split)}." if spec.split else ""
    raise UndiluteError(
        f"assignments.control: the spec says {spec.control!r}, but the data has {listing(labels)}."
        f"{named} {suggestion(spec.control, labels)}"
    )


def _merged(spellings: dict[object, int]) -> Finding:
    message = f"The labels {listing(spellings)} are counted as one variant. Rename them if they are not."
    return Finding("labels_merged", "warning", None, message)
