"""What every output opens with: its answer, in plain words."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from undilute.records import Answer, Effect, Verdict
from undilute.report import rehearsals, reviews, words
from undilute.report.tables import grouped, heading, headlines, sign_of
from undilute.spelling import amount, joined
from undilute.stats.multiple import benjamini_hochberg

HALVES = ["first half", "second half"]
_TONES = {
    "Ship": "good",
    "Trust": "good",
    "Do not ship": "bad",
    "Invalid": "bad",
    "Failed": "bad",
    "Do not trust": "bad",
}


class Statement(NamedTuple):
    label: str
    text: str

    @property
    def tone(self) -> str:
        return _TONES.get(self.label, "open")


def opening(answer: Answer) -> list[Statement]:
    verdicts = sorted(answer.verdicts, key=lambda one: one.variant not in answer.best)
    found = [*_best(answer), *(_verdict(answer, one) for one in verdicts), *_on_clicks(answer)]
    found += map(Statement._make, [*rehearsals.conclusions(answer), *reviews.conclusions(answer)])
    return found or [*_without_verdict(answer)]


def _best(answer: Answer) -> Iterator[Statement]:
    beaten = [
        one.variant for one in answer.verdicts if one.decision == "ship" and one.variant not in answer.best
    ]
    if len(answer.best) + len(beaten) < 2:
        return
    sign, alpha = sign_of(answer, answer.settings["primary"]), answer.settings["alpha"]
    wins = {(one.variant, one.against) for one in answer.pairs if one.wins(sign, alpha)}
    losers = [one for one in beaten if all((best, one) in wins for best in answer.best)]
    beats = joined([*losers, str(answer.control)])
    if len(answer.best) == 1:
        yield Statement("Ship", f"{answer.best[0]}: it beats {beats}.")
        return
    who = "both" if len(answer.best) == 2 else "all"
    tested = {(one.variant, one.against) for one in answer.pairs if one.p_adjusted is not None}
    comparable = tested.issuperset(combinations(answer.best, 2))
    apart = "they cannot be told apart" if comparable else "they cannot be set against each other"
    yield Statement("Ship", f"{joined(answer.best, 'or')}: {apart}, and {who} beat {beats}.")


def _verdict(answer: Answer, verdict: Verdict) -> Statement:
    label = verdict.decision.replace("_", " ").capitalize()
    if (
        verdict.decision == "ship"
        and answer.best
        and sum(one.decision == "ship" for one in answer.verdicts) > 1
    ):
        label = "Best" if verdict.variant in answer.best else "Runner-up"
    return Statement(label, " ".join([f"{verdict.variant}: {verdict.reason}", *_steady(answer, verdict)]))


def _steady(answer: Answer, verdict: Verdict) -> Iterator[str]:
    key = answer.settings.get("primary"), verdict.variant
    tests = [one.p for one in answer.differences if (one.metric, one.variant, one.between) == (*key, HALVES)]
    if answer.settings.get("before_end") and verdict.decision != "invalid" and tests and tests[0] is not None:
        early, late = (
            words.percent(one.lift, "+") for one in answer.halves if (one.metric, one.variant) == key
        )
        moved = f"{early} in the first half of the days so far, and {late} in the second"
        if tests[0] < answer.settings["alpha"]:
            yield f"The effect is not steady: {moved}."
        else:
            yield f"The effect may be steady: {moved}, which is within the noise."


def _on_clicks(answer: Answer) -> Iterator[Statement]:
    """Where the ranker that causes more is not the one whose items are taken most."""
    shown = {one.ranker: one.outcome_when_shown for one in answer.rankers}
    for row in headlines(answer) if answer.rankers else ():
        new, old = shown[row.variant], shown[str(answer.control)]
        if (
            row.method != "preference"
            and new is not None
            and old is not None
            and (row.effect or 0) * (new - old) < 0
        ):
            busier = row.variant if new > old else answer.control
            yield Statement(
                "Note",
                f"A count of {row.metric} on what was shown would point the other way: {busier}'s items have "
                f"{amount(max(new, old), digits=3)} each, against {amount(min(new, old), digits=3)}. That "
                "count includes what people would have done without being shown them. This test counts only "
                "what showing adds.",
            )


def _without_verdict(answer: Answer) -> Iterator[Statement]:
    if rows := headlines(answer):
        clear = [
            one for one in rows if one.p_adjusted is not None and one.p_adjusted < answer.settings["alpha"]
        ]
        moves = [f"{heading(answer, one.metric, one.variant)} is {_better(answer, one)}" for one in clear[:5]]
        moves += [f"{len(clear) - 5} more have moved"] if len(clear) > 5 else []
        found = joined(moves) if moves else "No change can be told from noise"
        if answer.is_invalid:
            found = "The data cannot be trusted, as the findings explain"
        elif answer.settings.get("before_end"):
            found += " so far, before the end"
        yield Statement(
            "No verdict",
            f"{found}. To get a verdict, name the primary metric: `analysis.primary`, or --primary.",
        )


def _better(answer: Answer, row: Effect) -> str:
    size = amount(row.effect, "+") if row.lift is None else words.percent(row.lift, "+")
    return f"{'better' if sign_of(answer, row.metric) * (row.effect or 0) > 0 else 'worse'} ({size})"


def segment_differences(answer: Answer) -> list[str]:
    """A sentence on each that is more than noise, once the number of tests is allowed for."""
    tests = [one for one in answer.differences if one.between != HALVES and one.p is not None]
    rows = grouped(
        (one for one in answer.effects if one.segment and one.headline and one.se),
        lambda one: (one.metric, one.variant, *(one.segment or ())),
    )
    found = []
    for test, p in zip(tests, benjamini_hochberg([one.p or 0.0 for one in tests]), strict=True):
        if p < answer.settings["alpha"]:
            own = rows[test.metric, test.variant, *test.between]
            # Among the segments whose intervals show it, so that a tiny one does not stand for the rest.
            by_lift = not any(one.ci for one in own)
            ends = [(ci, one) for one in own if (ci := one.lift_ci if by_lift else one.ci)]
            high, low = max(ends, key=lambda pair: pair[0][0])[1], min(ends, key=lambda pair: pair[0][1])[1]
            sizes = [
                f"{words.percent(one.lift, '+') if by_lift else amount(one.effect, '+', 3)} where "
                f"{words.segment(one.segment or {})}"
                for one in (high, low)
            ]
            found.append(
                f"The effect of {test.variant} on {test.metric} differs: it is {sizes[0]}, but {sizes[1]}."
            )
    if tests and not found:
        by = dict.fromkeys(" × ".join(one.between) for one in tests)
        return [f"No effect can be shown to differ by {joined(by, 'or')}."]
    return found
