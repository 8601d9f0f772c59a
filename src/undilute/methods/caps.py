"""One cap for all arms: a quantile of the values that are not zero."""

from dataclasses import dataclass, replace

from undilute.columns import where
from undilute.metrics.outcome import Cap, Outcome
from undilute.metrics.windows import HISTORY
from undilute.spec.models import Metric
from undilute.units.table import UnitTable


@dataclass(frozen=True)
class Capping:
    cap: Cap
    units: int
    share: float | None  # of the total, that the cap took


def capping(table: UnitTable, metric: Metric, outcome: Outcome) -> Capping | None:
    given = metric.cap if metric.cap_at is None else metric.cap_at
    if given is None:
        return None
    value, before = outcome.value()[0], outcome.value(HISTORY)[0]
    ends = list(given) if isinstance(given, tuple) else [given]
    if metric.cap is not None:
        ends = [
            float(f"{end:.13g}")
            for end in table.quantiles(value.only(value.differs(0) & value.finite()), ends)
        ]
    cap = Cap(ends[0] if len(ends) > 1 else None, ends[-1])
    cut = value - cap.clip(value)
    columns = abs(cut) > abs(value) * 1e-11, cut, value, abs(value), where(before.finite(), abs(before))
    [[units, taken, whole, size, size_before]] = table.totals(
        [where(value.finite(), one) for one in columns]
    ).values
    scale = float(f"{size_before / size:.6g}") if size and size_before else 1.0
    return Capping(replace(cap, history_scale=scale), int(units), float(taken / whole) if whole else None)
