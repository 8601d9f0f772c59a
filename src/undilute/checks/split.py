"""Whether the arms have the sizes that were planned: overall, in each phase, over time and in segments."""

from itertools import pairwise

import numpy as np

from undilute.checks.questions import Review, spelled_p
from undilute.errors import listing
from undilute.records import CHECK_ALPHA, Check, Finding
from undilute.spec.load import toml_value
from undilute.stats.distributions import counts_p
from undilute.stats.moments import Array, divide
from undilute.units.building import Units
from undilute.units.plan import Status
lazy from undilute.checks import ramps
lazy from undilute.checks.ramps import Entries
lazy from undilute.sources.activity import SLOT

_CODE = "sample_ratio_mismatch"


def review(units: Units) -> Review:
    sizes = units.enrolled.by_status[[Status.ANALYSED, Status.STILL_FOLLOWED]].sum(0)
    expected = sizes.sum(1, keepdims=True) * units.plan.variants.planned
    overall, by_phase = _p(sizes.sum(0), expected.sum(0)), _each_p(sizes, expected)
    checks, worst = [_check("the arms' sizes, against the plan", overall)], int(np.argmin(by_phase))
    if len(sizes) > 1:
        checks.append(_check("the arms' sizes in each phase", by_phase[worst]))
    if units.plan.assignments.clock:
        checks.append(_check("the arms' shares by time of entry", drifting := _drift_p(units)))
        if drifting < CHECK_ALPHA:
            return Review(checks, [Finding(_CODE, "invalid", None, _drifts(units, drifting))])
    if len(sizes) > 1 and by_phase[worst] < CHECK_ALPHA:
        message = _mismatch(units, f" of phase {worst + 1}", sizes[worst], expected[worst], by_phase[worst])
    elif overall < CHECK_ALPHA:
        message = _mismatch(units, "", sizes.sum(0), expected.sum(0), overall)
    else:
        return Review(checks)
    return Review(checks, [Finding(_CODE, "invalid", None, message)])


def of_counts(units: dict[str, int], planned: Array) -> Review:
    """Where only the arms' sizes are known."""
    sizes = np.array(list(units.values()))
    check = _check("the arms' sizes, against the plan", p := _p(sizes, planned * sizes.sum()))
    message = (
        f"{_seen('', list(units), sizes, planned * sizes.sum(), p)} If it was uneven by design, give `split`."
    )
    return Review([check], [] if check.passed else [Finding(_CODE, "invalid", None, message)])


def _p(units: Array, expected: Array) -> float:
    return counts_p(units, expected, int((expected > 0).sum()) - 1)


def _each_p(sizes: Array, expected: Array) -> list[float]:
    return [min(_p(*pair) * len(sizes), 1.0) for pair in zip(sizes, expected, strict=True)]


def _check(compares: str, p: float, code: str = _CODE) -> Check:
    return Check(code=code, metric=None, variant=None, compares=compares, p=p, passed=p >= CHECK_ALPHA)


def _seen(of_what: str, labels: list[str], sizes: Array, expected: Array, p: float) -> str:
    seen = ", ".join(
        f"{name} {count:,} ({count / sizes.sum():.1%}, planned {planned / sizes.sum():.1%})"
        for name, count, planned in zip(labels, sizes, expected, strict=True)
    )
    return (
        f"The arms do not match the planned split{of_what}: {seen}; {spelled_p(p)}. Assignment or logging is "
        "probably losing units; find out why before trusting any effect."
    )


def _mismatch(units: Units, of_what: str, sizes: Array, expected: Array, p: float) -> str:
    message = _seen(of_what, units.labels, sizes, expected, p)
    if not (units.experiment.assignments and units.experiment.assignments.splits):
        message += " If the split was uneven by design, and the same throughout, give the planned `split`."
    if not units.plan.assignments.clock:
        message += " If it was ramped, one `split` gives a wrong effect: give `time` and `phases`."
    return message


def drifts(units: Units) -> bool:
    return _drift_p(units) < CHECK_ALPHA


def _drift_p(units: Units) -> float:
    """Within each declared phase. A slot in which one starts holds two splits, and is passed over."""
    plan, entries = units.plan, Entries.of(units.entries(SLOT), len(units.labels))
    edges = pairwise([-np.inf, *plan.phases[1:], np.inf])
    each = [
        entries.between(start, end - SLOT - plan.pile + 1).drift_p(plan.span.zone) for start, end in edges
    ]
    return min(min(each) * len(each), 1.0)


def _drifts(units: Units, p: float) -> str:
    return (
        f"The split changes with the time of entry ({spelled_p(p)}), so pooling the units would mistake "
        "early against late for an effect. If that was not planned, find where units are lost. If it was a "
        "ramp, check these against its records, and put them in [assignments] in place of any `split`: "
        f"phases = {toml_value(ramps.phases(units))}"
    )


def in_segments(name: str, labels: list[str], sizes: Array, found: Review) -> list[bool]:
    """`sizes` is segment × arm × phase. Says which segments hold the arms in the experiment's own shares."""
    p_values = _each_p(sizes.sum(2), sizes.sum(1) @ divide(sizes.sum(0), sizes.sum((0, 1))).T)
    found.checks.append(check := _check(f"the arms' sizes by {name}", min(p_values), "segment_imbalance"))
    failed = [label for label, p in zip(labels, p_values, strict=True) if p < CHECK_ALPHA]
    message = (
        f"By {name}, the arms are out of proportion in {listing(failed)} ({spelled_p(min(p_values))}), which "
        "get no effects: treatment may have chosen who is in them. Segment by what was settled before "
        "assignment. If this was, find where units are lost."
    )
    if failed:
        found.findings.append(Finding(check.code, "warning", None, message))
    return [p >= CHECK_ALPHA for p in p_values]
