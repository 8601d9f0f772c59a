"""From an interleaving log and its outcomes to one row of scores per unit."""

from dataclasses import dataclass
from functools import cached_property

from undilute.engines.base import Engine, Row
from undilute.engines.sql import Stage, flag, nested, same, select, when

_EARLIEST_FIRST = "__when NULLS LAST, __request"
_CERTAIN = "(__p <= 0 OR __p >= 1)"


def _share(amount: str, size: str) -> str:
    return when(f"{size} <> 0", f"{amount} / {size}", "0")


@dataclass(frozen=True)
class InterleavedPlan:
    """`_logged` has __unit, __request, __item, __bit, __shown, __p, __rank, __start.

    It has __team if `drafted`, and __guess if `predicted`.
    """

    engine: Engine
    logged: Stage
    outcomes: Stage
    rankers: int
    timed: bool  # both the log and the outcomes have times
    drafted: bool
    predicted: bool

    def fetch(self, sql: str) -> list[Row]:
        return self.engine.fetch(sql, self.outcomes, self.items, self.requests, self.credited, self.scores)

    def _offers(self, ranker: int) -> str:
        return f"{self.engine.dialect.bit_and('__rankers', 1 << ranker)} > 0"

    def _side(self, ranker: int) -> str:
        """+1 for an item that only this ranker offers, -1 for one that only control does, and otherwise 0."""
        return f"({flag(self._offers(ranker))} - {flag(self._offers(0))})"

    def met(self, ranker: int) -> str:
        """Whether an item was listed where both this ranker and control took part.

        Of two rankers, one with no rows had an empty list. Of more, it may not have been asked.
        """
        pair = 1 | 1 << ranker
        return "TRUE" if self.rankers == 2 else f"{self.engine.dialect.bit_and('__entered', pair)} = {pair}"

    def rival(self, ranker: int) -> str:
        """What ends the names of control's sums over the requests that it shares with this ranker."""
        return "0" if self.rankers == 2 else f"0_{ranker}"

    @cached_property
    def items(self) -> Stage:
        columns = same("__unit", "__request", "__item") | {
            "__rankers": f"{self.engine.dialect.bit_or}(__bit)"
        }
        carried = [
            "__shown",
            "__p",
            "__rank",
            *(name for name, held in (("__team", self.drafted), ("__guess", self.predicted)) if held),
        ]
        columns |= {name: f"MAX({name})" for name in carried}
        about = "One row per request and item, with the rankers that offered it as a bit mask."
        sql = select(columns | {"__start": "MIN(__start)"}, self.logged, "GROUP BY __unit, __request, __item")
        return Stage("_items", about, sql, (self.logged,), kept=True)

    @cached_property
    def requests(self) -> Stage:
        columns = {
            "__whose": "__unit",
            "__which": "__request",
            "__served": "SUM(__shown)",
            "__expected": "SUM(__p)",
            "__when": "MIN(__start)",
            "__entered": f"{self.engine.dialect.bit_or}(__rankers)",
        }
        # One more than the last rank allows for ranks that start at 0.
        columns["__merged"] = flag(f"SUM({flag(self._offers(0))}) > MAX(__rank) + 1")
        for ranker in range(self.rankers):
            columns[f"__blind{ranker}"] = f"MAX({flag(f'{_CERTAIN} AND {self._side(ranker)} <> 0')})"
            columns[f"__sure{ranker}"] = f"MAX({flag(f'{_CERTAIN} AND {self._offers(ranker)}')})"
        about = "A blind request holds an unshared item that was certain to be shown or hidden."
        return Stage(
            "_requests",
            about,
            select(columns, self.items, "GROUP BY __unit, __request"),
            (self.items,),
            kept=True,
        )

    @cached_property
    def credited(self) -> Stage:
        about, inputs = (
            "Each unit's items, as the earliest request that listed them drew them.",
            (self.items, self.requests),
        )
        [(requests, units)] = self.engine.fetch(
            f"SELECT COUNT(*), COUNT(DISTINCT __whose) FROM {self.requests}", self.requests
        )
        joined = f"{self.items} JOIN {self.requests} ON __unit = __whose AND __request = __which"
        if requests == units:
            columns = {"*": "*", "__redrawn": "0", "__matters": "0", "__switched": "0"}
            return Stage("_credited", about, select(columns, joined), inputs)
        same_item = f"PARTITION BY {', '.join(map(self.engine.dialect.partition, ('__unit', '__item')))}"
        item = f"OVER ({same_item})"
        varies = {name: f"MIN({name}) {item} <> MAX({name}) {item}" for name in ("__shown", "__rankers")}
        columns = {
            "*": "*",
            "__place": f"row_number() OVER ({same_item} ORDER BY {_EARLIEST_FIRST})",
            # Passing from one ranker to another counts too, since only the first is credited.
            "__redrawn": flag(" OR ".join(varies.values())),
            "__matters": flag(f"MIN(__rankers) {item} < {(1 << self.rankers) - 1}"),
            "__switched": "0"
            if self.rankers == 2
            else flag(f"MIN(__entered) {item} <> MAX(__entered) {item}"),
        }
        sql = f"SELECT * FROM {nested(select(columns, joined), 'placed')} WHERE __place = 1"
        return Stage("_credited", about, sql, inputs, kept=True)

    def _gains(self) -> Stage:
        source, counts, early, doubtful = str(self.outcomes), "TRUE", "FALSE", "FALSE"
        if self.timed:
            source += f" JOIN {self.credited} ON __buyer = __unit AND __bought = __item"
            counts, early = "(__at >= __when OR __when IS NULL)", "__at < __when"
            doubtful = "__at < __when AND __latest >= __when"
        columns = same("__buyer", "__bought") | {"__y": f"SUM({when(counts, '__value')})"}
        columns |= {"__counted": f"SUM({flag(counts)})", "__early": f"SUM({flag(early)})"}
        columns["__doubtful"] = f"SUM({flag(doubtful)})"
        about = (
            "Each listed item's outcome. Where there are times, only what followed its first listing counts."
        )
        return Stage(
            "_gains",
            about,
            select(columns, source, "GROUP BY __buyer, __bought"),
            (self.outcomes, self.credited),
        )

    @cached_property
    def scores(self) -> Stage:
        weight = f"CASE WHEN {_CERTAIN} THEN 0 WHEN __shown = 1 THEN 1 / __p ELSE -1 / (1 - __p) END"
        items = select(
            {
                f"{self.credited}.*": f"{self.credited}.*",
                "__outcome": "COALESCE(__y, 0)",
                "__matched": "COALESCE(__counted, 0)",
                "__too_early": "COALESCE(__early, 0)",
                "__rounded": "COALESCE(__doubtful, 0)",
                "__weight": _share(weight, "__served"),
                # Over draws, the weight's mean square, and its mean cube divided by that.
                "__square": when(_CERTAIN, "0", _share("1 / (__p * (1 - __p))", "(__served * __served)")),
                "__lean": when(_CERTAIN, "0", _share("(1 / __p - 1 / (1 - __p))", "__served")),
            },
            f"{self.credited} LEFT JOIN _gains ON __unit = __buyer AND __item = __bought",
        )
        harm = "__redrawn * __matters"
        columns = {
            "__unit": "__unit",
            "items": "COUNT(*)",
            "matched": "SUM(__matched)",
            "early": "SUM(__too_early)",
            "rounded": "SUM(__rounded)",
            "redrawn": "SUM(__redrawn)",
            "switched": "SUM(__switched)",
            "harmed": f"SUM({harm})",
        }
        columns |= {"gained": "SUM(ABS(__outcome))", "harmed_gain": f"SUM({harm} * ABS(__outcome))"}
        groups = {"0": self._own(0, self.met(0))}
        for ranker in range(1, self.rankers):
            groups[str(ranker)] = self._own(ranker, self.met(ranker)) | self._difference(ranker)
            groups[self.rival(ranker)] = self._own(0, self.met(ranker))
        columns |= {
            f"{name}{suffix}": f"SUM({sql})" for suffix, sums in groups.items() for name, sql in sums.items()
        }
        sql = select(columns, nested(items, "weighted"), "GROUP BY __unit")
        return Stage("_scores", "One row of scores per unit.", sql, (self.credited, self._gains()), kept=True)

    @property
    def _values(self) -> dict[str, str]:
        return {"ips": "__outcome", **({"guess": "__guess"} if self.predicted else {})}

    def _own(self, ranker: int, met: str) -> dict[str, str]:
        mine = f"{self._offers(ranker)} AND {met}"
        sums = {
            "met": flag(met),
            "listed": flag(mine),
            "shown": when(mine, "__shown", "0"),
            "gain": when(mine, "__outcome", "0"),
            "shown_gain": when(mine, "__shown * __outcome", "0"),
        }
        if self.drafted:
            return sums | {"credit": when(f"__team = {ranker} AND {met}", "__outcome", "0")}
        sums["size"] = when(mine, _share(self.engine.dialect.number(1), "__served"), "0")
        sums["credit"] = when(f"{mine} AND __shown = 1", _share("__outcome", "__p"), "0")
        sums["doubt"] = when(met, f"__sure{ranker}", "0")
        sums |= {f"own_{name}": when(mine, f"__weight * {sql}", "0") for name, sql in self._values.items()}
        if self.predicted:
            sums["own_spread"] = when(mine, "__square * __guess * __guess", "0")
        return sums

    def _difference(self, ranker: int) -> dict[str, str]:
        if self.drafted:
            return {}
        side, told = self._side(ranker), f"__blind{ranker} = 0 AND {self.met(ranker)}"
        unshared, square = f"{told} AND {side} <> 0", "__square * __outcome * __outcome"
        sums = {name: when(told, f"{side} * __weight * {sql}", "0") for name, sql in self._values.items()}
        # The same per unit, and not per item served.
        sums |= {f"whole_{name}": f"({sql}) * __served" for name, sql in sums.items()}
        sums |= {"told": flag(told), "differs": when(self.met(ranker), f"ABS({side})", "0")}
        # The score's second and third moments, if showing an item changed nothing.
        sums["null_square"] = when(unshared, square, "0")
        sums["null_cube"] = when(unshared, f"{square} * {side} * __lean * __outcome", "0")
        if self.predicted:
            sums["spread"] = when(unshared, "__square * __guess * __guess", "0")
            sums["whole_spread"] = f"({sums['spread']}) * __served * __served"
        return sums
