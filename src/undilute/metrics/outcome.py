"""One metric's value for one unit, on any parts of its time."""

from dataclasses import dataclass, replace

from undilute.columns import ONE, TRIGGERED, UNTRIGGERED, ZERO, Column, Pair, extreme, total, where
from undilute.metrics.kind import MetricKind, Tallies, Totals
from undilute.metrics.windows import HISTORY, LIVE, Part, Parts


@dataclass(frozen=True)
class Cap:
    low: float | None
    high: float
    history_scale: float = 1.0  # history covers another length of time, so its cap is in proportion

    def clip(self, value: Column, scale: float = 1.0) -> Column:
        """Winsorize, but never change a zero."""
        capped = extreme("min", value, self.high * scale)
        if self.low is not None:
            capped = extreme("max", capped, self.low * scale)
        return capped if self.low is None and self.high >= 0 else where(value.differs(0), capped)


@dataclass(frozen=True)
class Line:
    """Turns a share above a threshold into the quantile's own scale, near that threshold."""

    level: float  # the value at a share of 0
    slope: float

    def __call__(self, amount: Column, size: Column) -> Column:
        return size * self.level + amount * self.slope


@dataclass(frozen=True)
class Quantile:
    metric: str
    level: float
    of: Outcome  # each unit's value or, `over_rows`, its tallies of the rows
    over_rows: bool
    past: float = 0.0  # the same quantile of history
    among: Column = ONE  # the rows, by their time
    step: float = 0.0  # to the next value, where ties hold the quantile still

    @property
    def estimand(self) -> str:
        name = "median" if self.level == 0.5 else f"{self.level:g} quantile"
        return f"{name} of the rows" if self.over_rows else name


@dataclass(frozen=True)
class Outcome:
    kind: MetricKind
    tallies: Tallies
    parts: dict[Part, Totals]
    cap: Cap | None = None
    related: tuple[Outcome, ...] = ()  # whose earlier values predict it, such as a funnel's other steps
    past_kind: MetricKind | None = None  # for history, where that has a threshold of its own
    quantile: Quantile | None = None  # which this outcome follows, along its `line`
    line: Line | None = None
    injected: Column = ZERO  # a made-up effect on the touched part, in a rehearsal

    @classmethod
    def of_one_row(cls, kind: MetricKind, tallies: Tallies, *, triggers: bool) -> Outcome:
        """A unit's one row may hold outcomes from any time, so all of it is touched if the unit triggers."""
        conditions = {Part.TOUCHED: TRIGGERED, Part.BEFORE: UNTRIGGERED} if triggers else {Part.TOUCHED: ONE}
        parts = {
            part: Totals(*(tally.only(condition).of_one_row() for tally in tallies if tally))
            for part, condition in conditions.items()
        }
        return cls(kind, tallies, parts)

    @property
    def has_history(self) -> bool:
        return Part.OLDER in self.parts

    @property
    def has_rows(self) -> bool:
        return self.parts[Part.TOUCHED].rows != ZERO

    def totals(self, parts: Parts = LIVE) -> Totals:
        own = [self.parts[part] for part in parts if part in self.parts]
        amount = self.tallies.amount.merged([one.amount for one in own])
        return Totals(amount, total(one.size for one in own), total(one.rows for one in own))

    def value(self, parts: Parts = LIVE) -> Pair:
        """The numerator and denominator of the metric on these parts alone."""
        kind = self.past_kind if self.past_kind and parts[0] in HISTORY else self.kind
        amount, size = kind.value(self.totals(parts))
        if self.line and parts[0] in LIVE:
            amount = self.line(amount, size)
        if Part.TOUCHED in parts:
            amount += self.injected
        if self.cap and amount != ZERO and not self.kind.yes_no:
            capped = self.cap.clip(amount, self.cap.history_scale if parts[0] in HISTORY else 1.0)
            if self.kind.is_ratio:
                size = where(amount.differs(0), size * capped / amount, size)
            amount = capped
        return amount.scaled_by(size), size

    def touched(self, parts: Parts) -> Pair:
        """What these parts add to the unit's numerator, and their share of its denominator."""
        rest = tuple(part for part in LIVE if part not in parts)
        amount, size = self.kind.touched(self.totals(parts), self.totals(rest), self.totals())
        amount = (self.line(amount, size) if self.line else amount) + self.injected
        if self.cap and not self.kind.yes_no:
            amount = amount * (self.value()[0] / replace(self, cap=None).value()[0])
        return amount.given(TRIGGERED), size.given(TRIGGERED)

    def predictors(self, parts: Parts) -> list[Column]:
        """Its value on parts that treatment cannot have touched, and those of the related outcomes."""
        return [*one.value(parts) for one in (self, *self.related)]

    def with_touched(self, amount: Column) -> Outcome:
        return replace(
            self, parts=self.parts | {Part.TOUCHED: self.parts[Part.TOUCHED]._replace(amount=amount)}
        )

    def renamed(self, names: dict[str, str]) -> Outcome:
        parts = {part: Totals(*(column.renamed(names) for column in own)) for part, own in self.parts.items()}
        return replace(self, parts=parts, related=tuple(one.renamed(names) for one in self.related))
