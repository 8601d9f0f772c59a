"""The variants: their labels as the data spells them, which is control, and the planned split."""

from dataclasses import dataclass

import numpy as np

from undilute import limits
from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage
from undilute.errors import UndiluteError, listing, suggestion
from undilute.spec.models import Assignments, Experiment
from undilute.spec.values import label, label_key
from undilute.stats.moments import Array

# Past this share, leaving units out or in their first variant can move the result.
MANY_UNITS = 0.01
_HANDFUL = 5
Spellings = dict[str, dict[object, int]]  # the usable rows of each spelling, by the label's key


@dataclass(frozen=True)
class Variants:
    """Control comes first."""

    labels: list[str]
    spellings: list[dict[object, int]]  # with the usable rows of each
    planned: Array  # phase × arm
    strays: dict[str, int]  # the rows of labels that the plan gives no share
    unusable: int = 0  # rows that lack a unit, a label or a time
    late: int = 0  # rows after the window's end

    @property
    def rows(self) -> list[int]:
        return [sum(same.values()) for same in self.spellings]

    def arm(self, dialect: Dialect) -> str:
        """SQL for each row's arm, however it spells its label."""
        cases = (
            f"WHEN {dialect.constant(value)} THEN {arm}"
            for arm, same in enumerate(self.spellings)
            for value in same
        )
        return f"CASE __variant {' '.join(cases)} END"


def count(
    engine: Engine, rows: Stage, among: str, usable: str, noun: str, column: str | None
) -> tuple[Spellings, int]:
    """Also how many of the rows `among` which we look are not `usable`, or have no label."""
    most = 10 * limits.VARIANTS
    counts = engine.fetch(
        f"SELECT __variant, COUNT(*), COUNT(CASE WHEN {usable} THEN 1 END)\n"
        f"FROM {rows} WHERE {among} GROUP BY __variant LIMIT {most + 1}",
        rows,
    )
    by_key: Spellings = {}
    for value, _, found in sorted(counts, key=lambda row: str(row[0])):
        if value is not None and label(value) and found:
            by_key.setdefault(label_key(label(value)), {})[value] = found
    advice = f"Is {column!r} the column of {noun}s, and not an id?"
    limits.at_most(limits.VARIANTS, len(counts) if len(counts) > most else len(by_key), f"{noun}s", advice)
    return by_key, sum(row[1] for row in counts) - sum(sum(same.values()) for same in by_key.values())


def arrange(by_key: Spellings, spec: Assignments) -> Variants:
    shown = {key: label(max(spellings, key=spellings.__getitem__)) for key, spellings in by_key.items()}
    if len(shown) == 1:  # as in A/A tests
        return Variants([*shown.values()], [*by_key.values()], np.ones((len(spec.splits) or 1, 1)), {})
    strays = _strays(spec, shown, by_key) if spec.splits else {}
    if spec.splits:  # in a ramp, an arm may have no units yet
        shown = {key: shown.get(key, name) for key, name in _planned(spec).items()}
    keys = _control_first(spec, shown)
    planned = _shares(spec.splits or [dict.fromkeys(keys, 1.0)], keys)
    return Variants([shown[key] for key in keys], [by_key.get(key, {}) for key in keys], planned, strays)


def _planned(spec: Assignments) -> dict[str, str]:
    return {label_key(name): name for split in spec.splits for name, share in split.items() if share}


def _strays(spec: Assignments, shown: dict[str, str], by_key: Spellings) -> dict[str, int]:
    planned, place = _planned(spec), "`phases`" if spec.phases else "`split`"
    expected = {label_key(name) for name, share in spec.splits[0].items() if share}
    if expected - shown.keys() or any(len(set(map(label_key, split))) < len(split) for split in spec.splits):
        raise UndiluteError(
            f"{place} names {listing(planned.values())}, but the data has "
            f"{listing(shown.values())}. Give each of the data's variants one share."
        )
    rows = {key: sum(same.values()) for key, same in by_key.items()}
    strays = {shown[key]: rows[key] for key in shown if key not in planned}
    if is_many(sum(strays.values()), sum(rows.values())):
        raise UndiluteError(
            f"{sum(strays.values()):,} rows are in {listing(strays)}, which {place} gives no share. Give "
            "them theirs or, if they are no part of this experiment, leave them out with `where`."
        )
    return strays


def is_many(count: int, whole: int) -> bool:
    return count > max(MANY_UNITS * whole, _HANDFUL)


def _shares(splits: list[dict[str, float]], keys: list[str]) -> Array:
    by_key = [{label_key(name): share for name, share in split.items()} for split in splits]
    sizes = np.array([[split.get(key, 0.0) for key in keys] for split in by_key])
    return np.asarray(sizes / sizes.sum(1, keepdims=True))


def planned_arms(experiment: Experiment, arms: int = 2) -> Array:
    """Each phase's planned shares, control's first. Without a plan, `arms` are equal."""
    spec = experiment.assignments
    if spec is None or not spec.splits:
        return np.full((1, max(arms, 2)), 1 / max(arms, 2))
    return _shares(spec.splits, _control_first(spec, _planned(spec)))


def planned_pair(experiment: Experiment, arms: int = 2) -> Array:
    """Control's and the smallest variant's shares in each phase. Both are 0 in a phase that lacks either."""
    shares = planned_arms(experiment, arms)
    pair = shares[:, [0, 1 + int(shares[:, 1:].sum(0).argmin())]]
    return np.asarray(pair * pair.all(1, keepdims=True))


def _control_first(spec: Assignments, shown: dict[str, str]) -> list[str]:
    labels = list(shown.values())
    if (control := spec.control_among(labels)) is not None:
        return [label_key(control), *sorted(shown.keys() - {label_key(control)})]
    if spec.control is None:
        raise UndiluteError(f"say which of {listing(labels)} is control, with `control` or --control.")
    named = f" The split names {listing(spec.split)}." if spec.split else ""
    raise UndiluteError(
        f"`control` is {spec.control!r}, but the data has {listing(labels)}.{named} "
        f"{suggestion(spec.control, labels)}"
    )
