"""One metric's value for one unit, as SQL over the unit table."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from undilute.spec.models import Kind
from undilute.sql.table import flag, number, when
from undilute.sql.tallies import HISTORY, LIVE, Part

Parts = tuple[Part, ...]
IS_TRIGGERED = "triggered = 1"


@dataclass(frozen=True)
class Column:
    """A number for every unit, never NULL."""

    sql: str
    yes_no: bool = False
    # The (question, answer) of the only units that it is non-zero for. Other answers' products are 0.
    support: tuple[str, str] | None = None
    # What a large constant in this column comes multiplied by, and so what a shift must be.
    presence: "Column | None" = None

    @classmethod
    def of(cls, condition: str) -> "Column":
        return cls(flag(condition), yes_no=True)

    def given(self, triggered: bool) -> "Column":
        """This column for the units that did, or did not, trigger, and 0 for the others."""
        support = ("triggered", str(int(triggered)))
        if self.sql == "0":
            return self
        sql = when(" = ".join(support), self.sql, "0")
        presence = None if self.yes_no else (self.presence or ONE).given(triggered)
        return Column(sql, self.yes_no, support, presence)

    def shifted(self, by: float, presence: "Column") -> "Column":
        if not by:
            return self
        amount = number(by) if presence == ONE else f"{number(by)} * {presence.sql}"
        support = self.support if self.support == presence.support else None
        return Column(f"({self.sql} - {amount})", support=support)


ONE = Column("1", yes_no=True)
TRIGGERED = ONE.given(True)


def total(columns: dict[Part, str], parts: Iterable[Part]) -> str:
    terms = [columns[part] for part in parts if part in columns]
    return f"({' + '.join(terms)})" if len(terms) > 1 else terms[0] if terms else "0"


def share(top: str, bottom: str) -> str:
    return "0" if "0" in (top, bottom) else when(f"{bottom} <> 0", f"{top} / {bottom}", "0")


@dataclass(frozen=True)
class Cap:
    low: float | None
    high: float
    history_scale: float = 1.0  # history covers another length of time, so its cap is in proportion

    def clip(self, sql: str, scale: float = 1.0) -> str:
        """Winsorize, but never change a zero."""
        capped = f"LEAST({sql}, {number(self.high * scale)})"
        if self.low is not None:
            capped = f"GREATEST({capped}, {number(self.low * scale)})"
        keeps_zero = self.low is None and self.high >= 0
        return capped if keeps_zero else when(f"{sql} = 0", "0", capped)


@dataclass(frozen=True)
class Triggering:
    sessions: dict[Part, str]
    fired: str


@dataclass(frozen=True)
class Outcome:
    """A metric's totals in each part of a unit's time."""

    kind: Kind
    top: dict[Part, str]
    bottom: dict[Part, str] = field(default_factory=dict)
    rows: dict[Part, str] = field(default_factory=dict)
    cap: Cap | None = None

    @property
    def has_history(self) -> bool:
        return Part.OLDER in self.top

    @property
    def has_denominator(self) -> bool:
        return self.kind in ("mean", "ratio")

    def value(self, parts: Parts = LIVE) -> tuple[Column, Column]:
        """The numerator and denominator of the metric on these parts alone."""
        top, bottom = total(self.top, parts), total(self.bottom, parts)
        if self.kind == "any":
            return Column.of(f"{top} > 0") if top != "0" else Column("0"), ONE
        size = ONE
        if self.has_denominator:
            size = Column.of(f"{bottom} > 0") if self.kind == "mean" and bottom != "0" else Column(bottom)
        amount = share(top, bottom) if self.kind == "mean" else top
        if self.cap and amount != "0":
            capped = self.cap.clip(amount, self.cap.history_scale if parts[0] in HISTORY else 1.0)
            if self.kind == "ratio":
                size = Column(when(f"{amount} = 0", bottom, f"{bottom} * {capped} / {amount}"))
            amount = capped
        return Column(amount, presence=size), size

    def touched(self, parts: Parts) -> tuple[Column, Column]:
        """What these parts contribute to the unit's numerator, and their part of its denominator."""
        whole, _ = self.value()
        rest = tuple(part for part in LIVE if part not in parts)
        top, bottom = total(self.top, parts), total(self.bottom, parts)
        size = Column(bottom, support=TRIGGERED.support) if self.kind == "ratio" else TRIGGERED
        if self.kind == "any":
            top = f"({whole.sql} - {self.value(rest)[0].sql})"
        elif self.kind == "mean":
            top, size = share(top, total(self.bottom, LIVE)), self.rate(parts)
        if self.cap and self.kind != "any":
            top = f"{top} * {share(whole.sql, replace(self, cap=None).value()[0].sql)}"
        return Column(top, support=TRIGGERED.support, presence=size), size

    def rate(self, parts: Parts, triggering: Triggering | None = None) -> Column:
        """TR: these parts' share of the denominator or, for a total, of the unit's sessions."""
        sizes = self.bottom if self.has_denominator or triggering is None else triggering.sessions
        return Column(share(total(sizes, parts), total(sizes, LIVE)), support=TRIGGERED.support)

    def renamed(self, names: dict[str, str]) -> "Outcome":
        top, bottom, rows = (
            {part: names.get(sql, sql) for part, sql in columns.items()}
            for columns in (self.top, self.bottom, self.rows)
        )
        return replace(self, top=top, bottom=bottom, rows=rows)
