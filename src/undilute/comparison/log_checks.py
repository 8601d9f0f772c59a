"""What can be wrong with an interleaving log and its outcomes."""

import math

from undilute.checks import events
from undilute.checks.questions import spelled_p
from undilute.comparison.stages import InterleavedPlan
from undilute.engines.base import Engine
from undilute.engines.sql import Stage, flag, grouped, nested, same
from undilute.errors import UndiluteError, listing
from undilute.records import CHECK_ALPHA, Finding, Severity
from undilute.spelling import counted, verb
from undilute.stats.distributions import two_sided_p

# Past this share of items or outcomes, redraws could move the result.
_MANY_REDRAWN = 0.01


def check_rows(engine: Engine, rows: Stage) -> None:
    def found(condition: str) -> bool:
        return bool(engine.fetch(f"SELECT 1 FROM {rows} WHERE {condition} LIMIT 1", rows))

    if found("__item IS NULL OR __p IS NULL OR __p < 0 OR __p > 1.000001"):
        raise UndiluteError(
            "every row needs an item, and a propensity from 0 to 1. Log `records()` as it is."
        )
    if not found("__shown = 0") and found("__p < 0.999999"):
        raise UndiluteError(
            "it holds only the items that were shown. The unshown ones are the control group, so without "
            "them no causal effect can be had. Log every row of `records()`."
        )


def request_findings(plan: InterleavedPlan) -> list[Finding]:
    off = flag("ABS(__served - __expected) > 0.02 + 0.005 * __served")
    others = range(1, plan.rankers)
    blind = flag(" OR ".join(f"__blind{one} > 0 AND {plan.met(one)}" for one in others))
    partial = flag(" OR ".join(f"NOT ({plan.met(one)})" for one in others))
    [(requests, contradicting, blinded, merged, lacking)] = plan.fetch(
        f"SELECT COUNT(*), SUM({off}), SUM({blind}), SUM(__merged), SUM({partial}) FROM {plan.requests}"
    )
    findings = _shown_rates(plan)
    if contradicting and not findings:
        message = (
            f"In {contradicting:,} of {requests:,} requests the items shown do not number the sum of the "
            "propensities. Rows were lost, or items were filtered after the draw; filter before it."
        )
        findings.append(Finding("propensity_mismatch", _severity(contradicting, requests), None, message))
    if merged:
        message = (
            f"{merged:,} of {requests:,} requests hold more items than ranks, so several share one id. That "
            "shrinks the effect. Give each of a unit's requests its own `request` in `records()`."
        )
        findings.append(Finding("merged_requests", _severity(merged, requests), None, message))
    if blinded and not plan.drafted:
        message = (
            f"{blinded:,} of {requests:,} requests hold an unshared item that was certain to be shown or "
            "hidden, and are left out. Serve fewer items than the lists hold together."
        )
        findings.append(Finding("certain_items", "warning", None, message))
    return findings + (_absent_rankers(plan, lacking, requests) if lacking else [])


def _absent_rankers(plan: InterleavedPlan, lacking: int, requests: int) -> list[Finding]:
    [(switched, items)] = plan.fetch(f"SELECT SUM(switched), SUM(items) FROM {plan.scores}")
    message = (
        f"{lacking:,} of {requests:,} requests lack some ranker. Each ranker is compared with control on the "
        "requests that hold both, so an empty list does not count against it."
    )
    if not switched:
        return [Finding("absent_rankers", "info", None, message)]
    message += (
        f" But {switched / items:.1%} of units' items were listed beside different rankers, and so were on "
        "show for longer than their rivals. Keep each unit's rankers fixed."
    )
    return [Finding("absent_rankers", _severity(int(switched), int(items)), None, message)]


def _severity(affected: int, requests: int) -> Severity:
    return "invalid" if affected > 0.01 * requests else "warning"


def _rates(plan: InterleavedPlan, *, by_unit: bool) -> tuple[float, list[float]]:
    """The p-value of the kind of item whose shown rate is most off, and its items, shown and expected."""
    kind = {"__rankers": "__rankers", "__tenth": "CEIL(__p * 10)"}
    sums = {
        "listed": "COUNT(*)",
        "shown": "SUM(__shown)",
        "expected": "SUM(__p)",
        "noise": "SUM(__p * (1 - __p))",
    }
    kinds = grouped(kind | (same("__unit") if by_unit else {}), sums, plan.credited)
    squares = "SUM((shown - expected) * (shown - expected))" if by_unit else "0"
    cells = plan.fetch(
        f"SELECT SUM(listed), SUM(shown), SUM(expected), GREATEST(SUM(noise), {squares}) "
        f"FROM {nested(kinds, 'kinds')} GROUP BY __rankers, __tenth"
    )
    rates = [[float(value) for value in cell] for cell in cells]
    # Bernstein's allowance for the skew of small counts keeps a rare draw from raising the alarm.
    scores = [
        abs(shown - expected) / math.sqrt(variance + abs(shown - expected) / 3 + 0.1)
        for _, shown, expected, variance in rates
    ]
    return two_sided_p(max(scores)) * len(scores), rates[scores.index(max(scores))][:3]


def _shown_rates(plan: InterleavedPlan) -> list[Finding]:
    """Among items with the same rankers and about the same propensity, is that share shown?"""
    # A unit's requests share a seed and so are not independent, which is worth a query only on an alarm.
    for by_unit in (False, True):
        p, (items, shown, expected) = _rates(plan, by_unit=by_unit)
        if p >= CHECK_ALPHA:
            return []
    message = (
        f"Of {counted(items, 'item')} with a propensity of {expected / items:.1%}, "
        f"{shown / items:.1%} were shown ({spelled_p(p)}). "
        "The service is not showing what it drew, rows are missing, or units share a seed."
    )
    return [Finding("propensity_mismatch", "invalid", None, message)]


def outcome_findings(plan: InterleavedPlan, time: str | None, step: int) -> list[Finding]:
    sums = ", ".join(
        f"SUM({name})"
        for name in ("items", "matched", "early", "rounded", "redrawn", "harmed", "gained", "harmed_gain")
    )
    items, matched, early, rounded, redrawn, harmed, gained, harmed_gain = map(
        float, plan.fetch(f"SELECT {sums} FROM {plan.scores}")[0]
    )
    if not (matched or rounded):
        raise UndiluteError(_no_match(plan))
    needed = ["__value", "__buyer", "__bought", *(["__at"] if plan.timed else [])]
    [(missing,)] = plan.fetch(
        f"SELECT COUNT(*) FROM {plan.outcomes} WHERE {' IS NULL OR '.join(needed)} IS NULL"
    )
    rows = f"{counted(missing, 'row')} of outcomes {verb(missing, 'lacks', 'lack')}"
    message = f"{rows} a unit, an item, a value or a time, and {verb(missing, 'counts', 'count')} as 0."
    findings = [events.missing_values(message)] if missing else []
    if early:
        message = (
            f"{early:,.0f} of {early + matched:,.0f} outcomes of listed items come before the listing by "
            f"{time!r}, and do not count. If that is a surprise, check `timezone`: times without a zone were "
            f"read as {plan.engine.options.zone}."
        )
        findings.append(Finding("early_outcomes", "info", None, message))
    if rounded:
        severity: Severity = "invalid" if rounded > events.MUCH * matched else "info"
        findings.append(
            events.rounded_times(
                f"{rounded:,.0f} of the outcomes come before their item's listing", step, severity
            )
        )
    if redrawn:
        biased = not plan.drafted and (harmed > _MANY_REDRAWN * items or harmed_gain > _MANY_REDRAWN * gained)
        message = (
            f"{redrawn / items:.1%} of units' items were drawn again in a later request, with another "
            "result or for another ranker. "
            f"{'That biases the comparison' if biased else 'That is unlikely to move the comparison'}: an "
            "item hidden today and shown tomorrow is no control. Seed by unit, and keep each unit's lists "
            "fixed for the test."
        )
        findings.append(Finding("redrawn_items", "invalid" if biased else "warning", None, message))
    return findings


def _no_match(plan: InterleavedPlan) -> str:
    theirs, ours = (
        listing(
            f"{unit}, {item}"
            for unit, item in plan.fetch(f"SELECT {columns} FROM {table} ORDER BY 1, 2 LIMIT 3")
        )
        for columns, table in (("__buyer, __bought", plan.outcomes), ("__unit, __item", plan.items))
    )
    later = " after it was listed. Check the times too" if plan.timed else ""
    return (
        f"No outcome is for an item in its unit's lists{later}. "
        f"Outcomes' units and items look like {theirs}; the log's like {ours}."
    )
