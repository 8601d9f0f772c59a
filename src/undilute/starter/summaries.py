"""Tables that sum their units already, reshaped for `--summary`."""

import csv
import io
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from undilute.output import as_text
from undilute.sources.profiles import Profiled
from undilute.starter import columns, names
from undilute.starter.layout import Layout
from undilute.starter.names import Words, words

type Row = dict[str, Any]
_FIGURES = {
    "units": Words("count n units users"),
    "mean": Words("mean avg"),
    "variance": Words("variance var"),
}
_ARMS = {"control": Words("c control ctrl a"), "treatment": Words("t treatment test variant b")}


def is_ready(file: Profiled) -> bool:
    return all(map(file.table.lookup, ("variant", "metric", *_FIGURES)))


def _column(file: Profiled, *kinds: Words) -> str | None:
    fitting = (one for one in file.columns if len(words(one)) == len(kinds))
    return next((name for name in fitting if all(kind.within(name) for kind in kinds)), None)


def reshaped(layout: Layout) -> str | None:
    """As CSV. None if this is no such table."""
    rows = list(_side_by_side(layout.whole)) or list(_running_counts(layout))
    if not rows:
        return None
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows(map(as_text, row) for row in (rows[0], *(row.values() for row in rows)))
    return text.getvalue()


def _side_by_side(file: Profiled) -> Iterator[Row]:
    """Control's count, mean and variance stand beside the variant's. Each comparison's last row counts."""
    found = {(arm, key): _column(file, _ARMS[arm], _FIGURES[key]) for arm in _ARMS for key in _FIGURES}
    figures = {key: name for key, name in found.items() if name}
    metric = next((name for name in file.columns if Words("metric").are_all(name)), None)
    if len(figures) < len(found) or metric is None:
        return
    keys = [name for name in file.columns if names.EXPERIMENT.are_all(name) or names.ARM.are_all(name)]
    rows = file.values([*keys, metric, *figures.values()])
    rows.sort(key=lambda row: sum(row[figures[arm, "units"]] or 0 for arm in _ARMS))  # they only grow
    last = {("/".join(str(row[key]) for key in keys) or "all", row[metric]): row for row in rows}
    for (experiment, name), row in sorted(last.items(), key=lambda pair: str(pair[0])):
        for arm in _ARMS:
            labels = {"experiment": experiment, "metric": name, "variant": arm}
            yield labels | {key: row[figures[arm, key]] for key in _FIGURES}


def _running_counts(layout: Layout) -> Iterator[Row]:
    """Units and how many of them converted: a row for each arm, or running totals whose last counts."""
    file, variant, crowd = layout.own, layout.variant, layout.crowd
    if not (variant and crowd):
        return
    counts = [one.name for one in file.columns.values() if one.is_whole and one is not crowd]
    counts = [name for name in counts if names.rank(name) > 1 and not names.MONEY.within(name)]
    order = columns.times(file, of_entry=False)[:1]
    rows = [
        row for row in file.values([variant.name, crowd.name, *order, *counts]) if None not in row.values()
    ]
    rows.sort(key=lambda row: [row[name] for name in order])
    arms = {
        row[variant.name]: [one for one in rows if one[variant.name] == row[variant.name]]
        for row in rows[:1000]
    }
    if not all(_only_grows(own, [crowd.name, *counts]) for own in arms.values()):
        return
    for name in (one for one in counts if all(own[-1][one] <= own[-1][crowd.name] for own in arms.values())):
        for arm, (*_, last) in arms.items():
            units, rate = last[crowd.name], last[name] / last[crowd.name]
            variance = rate * (1 - rate) * units / (units - 1)
            yield {"metric": name, "variant": arm, "units": units, "mean": rate, "variance": variance}


def _only_grows(rows: list[Row], counts: list[str]) -> bool:
    """A few days' own counts may rise by chance, and a ramp's rise by leaps. The first count is of units."""
    if len(rows) < 5:
        return len(rows) == 1
    rises = all(earlier[name] <= later[name] for earlier, later in pairwise(rows) for name in counts)
    first, *_, before, last = (row[counts[0]] for row in rows)
    return bool(rises and 2 * first <= last <= 1.4 * before)
