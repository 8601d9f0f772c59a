"""Simulated experiments whose truth is known, because every unit's outcome is drawn under both arms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from undilute.spec.values import DAY, SECOND
from undilute.stats.moments import Array

Columns = dict[str, Array]
START = np.datetime64("2026-02-01", "us")
DAYS = 14  # of the experiment, and of history


@dataclass(frozen=True)
class World:
    """`tables` and `spec` go to `analyze`. `truth` is each metric's overall effect on these very units."""

    tables: dict[str, Columns]
    spec: dict[str, Any]
    truth: dict[str, float]


def _times(days: Array) -> Array:
    return np.asarray(START + (np.floor(days * DAY / SECOND) * SECOND).astype("timedelta64[us]"))


def _assign(
    rng: np.random.Generator, users: int, split: dict[str, float], entry: Array
) -> tuple[Columns, Array]:
    arms = rng.choice(len(split), users, p=np.array(list(split.values())) / sum(split.values()))
    platforms = np.array(["android", "ios", "web"])[rng.choice(3, users, p=[0.45, 0.35, 0.2])]
    table = {
        "user_id": np.arange(users),
        "variant": np.array(list(split))[arms],
        "assigned_at": _times(entry),
    }
    return table | {"platform": platforms}, arms > 0


def _spec(split: dict[str, float], **sections: Any) -> dict[str, Any]:
    assignments = {"table": "assignments", "unit": "user_id", "variant": "variant", "time": "assigned_at"}
    window = {"start": "2026-02-01", "end": "2026-02-15", "history": f"{DAYS}d"}
    return {"assignments": assignments | {"split": split}, "window": window, **sections}


@dataclass(frozen=True)
class Search:
    """Users search in sessions, and a feature may fire in a session and raise its chance of success."""

    users: int = 20_000
    reach: float = 0.12  # the share of users who can meet the feature at all
    rate: float = 0.12  # for them, the mean share of sessions in which it fires
    effect: float = 0.1  # on the chance that a triggered session succeeds
    by_frequency: float = 0.0  # how much more that is for users who trigger often
    carry_over: float = 0.0  # the effect on later sessions that do not trigger
    comes_back: float = 0.0  # more sessions after the first trigger, as a share
    triggers_again: float = 0.0  # more triggers after the first, as a share
    fades: bool = False  # no effect in the second week
    entry_days: float = 7.0

    def draw(
        self, seed: int = 0, split: dict[str, float] | None = None, *, treated: bool | None = None
    ) -> World:
        """`treated` puts everyone under one arm's outcomes, whatever their label."""
        rng, split = np.random.default_rng(seed), split or {"control": 50, "treatment": 50}
        entry = rng.uniform(0, self.entry_days, self.users)
        assignments, in_treatment = _assign(rng, self.users, split, entry)
        user, day, outcomes = self._sessions(rng, entry)
        arm = in_treatment[user] if treated is None else np.full(len(user), treated)
        happens, fires, succeeds = (np.where(arm, one, other) for other, one in zip(*outcomes, strict=True))
        logged = {
            "user_id": user,
            "session_id": np.arange(len(user)),
            "searched_at": _times(day),
            "weather_eligible": fires,
            "clicked": succeeds,
        }
        metrics = {
            "success_rate": {"events": "searches", "per": "session", "mean": "max(clicked)"},
            "successes": {"events": "searches", "sum": "clicked"},
            "click_rate": {"events": "searches", "ratio": ["clicked", "1"]},
        }
        spec = _spec(
            split,
            events={"searches": {"table": "searches", "time": "searched_at", "session": "session_id"}},
            trigger={"events": "searches", "when": "weather_eligible"},
            metrics=metrics,
        )
        live = _times(day) >= assignments["assigned_at"][user]
        control, treatment = (
            self._values(user, happens & live, succeeds) for happens, _, succeeds in outcomes
        )
        truth = dict(zip(metrics, (treatment - control).tolist(), strict=True))
        return World(
            {"assignments": assignments, "searches": {k: v[happens] for k, v in logged.items()}}, spec, truth
        )

    def _sessions(
        self, rng: np.random.Generator, entry: Array
    ) -> tuple[Array, Array, list[tuple[Array, Array, Array]]]:
        """Each possible session, and whether it happens, fires and succeeds under each arm."""
        activity = rng.gamma(1.5, 0.5 / 1.5, self.users)
        skill = rng.beta(4, 3, self.users)
        interest = rng.beta(20 * self.rate, 20 * (1 - self.rate), self.users) * (
            rng.random(self.users) < self.reach
        )
        user = np.repeat(np.arange(self.users), rng.poisson(activity * 2 * DAYS * (1 + self.comes_back)))
        day = rng.uniform(-DAYS, DAYS, len(user))
        usual, firing, luck = rng.random((3, len(user)))
        happens, fires = usual * (1 + self.comes_back) < 1, firing < interest[user]
        live = _times(day) >= _times(entry)[user]
        first = np.full(self.users, np.inf)
        np.minimum.at(first, user[happens & fires & live], day[happens & fires & live])
        after = day > first[user]
        fires_treated = fires | (after & (firing < interest[user] * (1 + self.triggers_again)))
        gain = self.effect * (1 + self.by_frequency * interest[user]) * (day < DAYS / 2 if self.fades else 1)
        boost = np.where(fires_treated & (day >= first[user]), gain, self.carry_over * after)
        return (
            user,
            day,
            [
                (happens, fires, luck < skill[user]),
                (happens | after, fires_treated, luck < skill[user] + boost),
            ],
        )

    def _values(self, user: Array, counted: Array, succeeds: Array) -> Array:
        sessions, successes = (
            np.bincount(user, weights, self.users) for weights in (counted, counted & succeeds)
        )
        return np.array(
            [
                np.mean(successes[sessions > 0] / sessions[sessions > 0]),
                successes.mean(),
                successes.sum() / sessions.sum(),
            ]
        )


@dataclass(frozen=True)
class Whales:
    """Most users never pay, and a few of the payers spend most of the money."""

    users: int = 20_000
    payers: float = 0.3
    spread: float = 1.5  # of the log of a payer's usual spending
    lift: float = 0.0
    added: float = 0.0  # to every unit's spending
    on: str = "everyone"  # or "typical" users only, or the "tail" only
    tail: float = 0.97  # the quantile of payers' history where the tail begins

    def spending(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """History, then spending under control and under treatment."""
        wealth = rng.lognormal(2.0, self.spread, self.users) * (rng.random(self.users) < self.payers)
        # Large spenders rarely skip a period.
        buys = rng.random((2, self.users)) < 0.5 + 0.45 * wealth / (wealth + 30)
        before, during = np.round(wealth * buys * rng.lognormal(0, 0.5, (2, self.users)), 2)
        in_tail = before > np.quantile(before[before > 0], self.tail)
        moved = {"everyone": True, "typical": ~in_tail, "tail": in_tail}[self.on]
        return before, during, during + (during * self.lift + self.added) * moved

    def draw(
        self, seed: int = 0, split: dict[str, float] | None = None, *, treated: bool | None = None
    ) -> World:
        rng, split = np.random.default_rng(seed), split or {"control": 50, "treatment": 50}
        assignments, in_treatment = _assign(rng, self.users, split, np.zeros(self.users))
        before, control, treatment = self.spending(rng)
        amount = np.concatenate(
            [before, np.where(in_treatment if treated is None else treated, treatment, control)]
        )
        day = np.concatenate([rng.uniform(-DAYS, 0, self.users), rng.uniform(0, DAYS, self.users)])
        orders = {"user_id": np.tile(np.arange(self.users), 2), "ordered_at": _times(day), "amount": amount}
        spec = _spec(
            split,
            events={"orders": {"table": "orders", "time": "ordered_at"}},
            metrics={"revenue": {"events": "orders", "sum": "amount", "strata": "auto"}},
        )
        tables = {
            "assignments": assignments,
            "orders": {name: values[amount != 0] for name, values in orders.items()},
        }
        return World(tables, spec, {"revenue": float((treatment - control).mean())})
