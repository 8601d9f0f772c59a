"""Counts, means and variances with control's beside the variant's, reshaped for `--summary`."""

import csv
import io

from undilute.output import as_text
from undilute.sources.profiles import Profiled
from undilute.starter import names
from undilute.starter.names import Words, words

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


def reshaped(file: Profiled) -> str | None:
    """As CSV, with each comparison as it stood last. None if this is no such table."""
    found = {(arm, key): _column(file, _ARMS[arm], _FIGURES[key]) for arm in _ARMS for key in _FIGURES}
    figures = {key: name for key, name in found.items() if name}
    metric = next((name for name in file.columns if Words("metric").are_all(name)), None)
    if len(figures) < len(found) or metric is None:
        return None
    keys = [name for name in file.columns if names.EXPERIMENT.are_all(name) or names.ARM.are_all(name)]
    rows = file.values([*keys, metric, *figures.values()])
    # Running totals only grow, so the last has the most units.
    rows.sort(key=lambda row: sum(row[figures[arm, "units"]] or 0 for arm in _ARMS))
    last = {("/".join(str(row[key]) for key in keys) or "all", row[metric]): row for row in rows}
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["experiment", "metric", "variant", *_FIGURES])
    for labels in sorted(last, key=str):
        for arm in _ARMS:
            writer.writerow(
                [*map(as_text, labels), arm, *(last[labels][figures[arm, key]] for key in _FIGURES)]
            )
    return text.getvalue()
