"""The variants: their labels as the data spells them, which is control, and the planned split."""

from dataclasses import dataclass

import numpy as np

from undilute import limits
from undilute.engines.base import Engine
from undilute.errors import UndiluteError, listing, suggestion
from undilute.records import CHECK_ALPHA, Finding
from undilute.spec.models import Assignments
from undilute.spec.values import label, label_key
from undilute.sql import assigned
from undilute.sql.assigned import Period
from undilute.sql.logs import Log
from undilute.stats.distributions import counts_p
from undilute.stats.moments import Array


@dataclass(frozen=True)
class Variants:
    """Control comes first."""

    labels: list[str]
    spellings: list[list[object]]
    rows: Array  # usable rows of the assignments
    planned: Array
    findings: list[Finding]


def read(engine: Engine, log: Log, period: Period, spec: Assignments, *, compared: bool) -> Variants:
    """`compared` is off where the variants only have to be told apart, as in A/A tests."""
    has_unit = "__unit IS NOT NULL" if log.unit else "TRUE"
    has_time = "__start IS NOT NULL" if log.clock else "TRUE"
    most = 10 * limits.VARIANTS
    counts = engine.fetch(
        f"SELECT __variant, COUNT(*), COUNT(CASE WHEN {has_unit} AND {has_time} THEN 1 END)\n"
        f"FROM {log.rows} WHERE {assigned.in_time(log, period)} GROUP BY __variant LIMIT {most + 1}"
    )
    by_key: dict[str, dict[object, int]] = {}
    for value, _, usable in sorted(counts, key=lambda row: str(row[0])):
        if value is not None and label(value) and usable:
            by_key.setdefault(label_key(label(value)), {})[value] = usable
    advice = f"Is {spec.variant!r} the column of {_noun(log)}s, and not an id?"
    found = len(counts) if len(counts) > most else len(by_key)
    limits.at_most(limits.VARIANTS, found, f"{_noun(log)}s", advice)
    shown = {key: label(max(spellings, key=spellings.__getitem__)) for key, spellings in by_key.items()}
    if spec.split and len(shown) > 1:
        _planned(spec, shown, list(shown))  # a split that names other labels says more than a missing control
    if len(shown) < (2 if compared else 1):
        raise UndiluteError(_too_few(log, period, shown))
    control = _control(spec, shown) if len(shown) > 1 else next(iter(shown))
    keys = [control, *sorted(key for key in shown if key != control)]
    rows = np.array([sum(by_key[key].values()) for key in keys])
    findings = _findings(sum(row[1] for row in counts) - int(rows.sum()), by_key)
    planned = _planned(spec, shown, keys) if len(keys) > 1 else np.ones(1)
    return Variants(
        [shown[key] for key in keys], [list(by_key[key]) for key in keys], rows, planned, findings
    )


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


def _planned(spec: Assignments, shown: dict[str, str], keys: list[str]) -> Array:
    split = {label_key(name): size for name, size in (spec.split or dict.fromkeys(shown, 1.0)).items()}
    if set(split) != set(shown) or len(split) != len(spec.split or shown):
        raise UndiluteError(
            f"assignments.split: the spec names {listing(spec.split or [])}, but the data has "
            f"{listing(shown.values())}. Give each of the data's variants one share."
        )
    return np.array([split[key] / sum(split.values()) for key in keys])


def _findings(unusable: int, by_key: dict[str, dict[object, int]]) -> list[Finding]:
    findings = []
    if unusable:
        message = (
            f"{unusable:,} rows of the assignments lack a unit, a variant or a time, and are left out. "
            "If they are not random, fix the logging."
        )
        findings.append(Finding("unusable_assignments", "warning", None, message))
    for spellings in by_key.values():
        if len(spellings) > 1:
            message = (
                f"The labels {listing(spellings)} are counted as one variant. Rename them if they are not."
            )
            findings.append(Finding("labels_merged", "warning", None, message))
    return findings


def sample_ratio(variants: Variants, units: Array, spec: Assignments) -> list[Finding]:
    p = counts_p(units, units.sum() * variants.planned, len(units) - 1)
    if p >= CHECK_ALPHA:
        return []
    seen = ", ".join(
        f"{name} {count:,} ({count / units.sum():.1%}, planned {share:.1%})"
        for name, count, share in zip(variants.labels, units, variants.planned, strict=True)
    )
    cause = "Assignment or logging is probably losing units; find out why before trusting any effect."
    hint = "" if spec.split else " If the split was meant to be uneven, give `split` (--split)."
    message = f"The arms do not match the planned split: {seen}; p = {p:.1g}. {cause}{hint}"
    return [Finding("sample_ratio_mismatch", "invalid", None, message)]
