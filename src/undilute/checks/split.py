"""Whether the arms have the sizes that were planned: overall, in each phase, over time and in segments."""

from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise

import numpy as np

from undilute.analysis.checks import spelled_p
from undilute.analysis.prepared import Prepared
from undilute.errors import listing
from undilute.records import CHECK_ALPHA, Check, Finding
from undilute.sources.activity import SLOT, local_days, slot_of
from undilute.spec import values
from undilute.spec.load import toml_value
from undilute.spec.values import HOUR, MINUTE, SECOND
from undilute.sql.assigned import ASSIGNED, Status
from undilute.stats import drift
from undilute.stats.distributions import counts_p
from undilute.stats.moments import Array, divide

CODE = "sample_ratio_mismatch"
_IN_PLAN = [Status.ANALYSED, Status.STILL_FOLLOWED]
_LOSING_UNITS = "Assignment or logging is probably losing units; find out why before trusting any effect."


@dataclass(frozen=True)
class _Entries:
    """How many units entered each arm, from each moment on."""

    moments: Array
    counts: Array  # moment × arm


def review(prepared: Prepared) -> tuple[list[Check], list[Finding]]:
    units, planned = prepared.census.by_status[_IN_PLAN].sum(0), prepared.variants.planned
    expected = units.sum(1, keepdims=True) * planned
    overall = _p(units.sum(0), expected.sum(0))
    checks = [_check("the arms' sizes, against the plan", overall)]
    by_phase = [min(_p(*pair) * len(units), 1.0) for pair in zip(units, expected, strict=True)]
    if len(units) > 1:
        checks.append(_check("the arms' sizes in each phase", min(by_phase)))
    if prepared.bound.assignments.clock:
        entries = _entries(prepared)
        checks.append(_check("the arms' shares by time of entry", drifting := _drift_p(prepared, entries)))
        if drifting < CHECK_ALPHA:
            return checks, [_drifts(prepared, entries, drifting)]
    if all(check.passed for check in checks):
        return checks, []
    if len(units) == 1 or min(by_phase) >= CHECK_ALPHA:
        return checks, [_mismatch(prepared, "", units.sum(0), expected.sum(0), overall)]
    worst = int(np.argmin(by_phase))
    return checks, [
        _mismatch(prepared, f" of phase {worst + 1}", units[worst], expected[worst], by_phase[worst])
    ]


def _p(units: Array, expected: Array) -> float:
    return counts_p(units, expected, int((expected > 0).sum()) - 1)


def _check(compares: str, p: float) -> Check:
    return Check(code=CODE, metric=None, variant=None, compares=compares, p=p, passed=p >= CHECK_ALPHA)


def _mismatch(prepared: Prepared, of_what: str, units: Array, expected: Array, p: float) -> Finding:
    seen = ", ".join(
        f"{name} {count:,} ({count / units.sum():.1%}, planned {planned / units.sum():.1%})"
        for name, count, planned in zip(prepared.variants.labels, units, expected, strict=True)
    )
    message = f"The arms do not match the planned split{of_what}: {seen}; {spelled_p(p)}. {_LOSING_UNITS}"
    assert prepared.experiment.assignments is not None
    if not prepared.experiment.assignments.splits:
        message += " If the split was uneven by design, and the same throughout, give the planned `split`."
    if not prepared.bound.assignments.clock:
        message += " If it was ramped, one `split` gives a wrong effect: give `time` and `phases`."
    return Finding(CODE, "invalid", None, message)


def _entries(prepared: Prepared, length: int = SLOT, among: str = "TRUE") -> _Entries:
    slot = slot_of(f"(__since + {prepared.plan.period.lead})", length)
    rows = prepared.engine.fetch(
        f"SELECT {slot}, __arm, COUNT(*) FROM {ASSIGNED} "
        f"WHERE __status IN ({', '.join(str(int(one)) for one in _IN_PLAN)}) AND {among} GROUP BY 1, 2"
    )
    slots, arms, units = np.array(rows, np.int64).T
    moments, places = np.unique(slots * length, return_inverse=True)
    counts = np.zeros((len(moments), len(prepared.units)))
    counts[places, arms] = units
    return _Entries(moments, counts)


def _drift_p(prepared: Prepared, entries: _Entries) -> float:
    """Within each declared phase. A slot in which one starts holds two splits, and is passed over."""
    period, starts = prepared.plan.period, np.array(prepared.plan.phases.starts[1:], np.int64)
    first, last = (
        starts.searchsorted(entries.moments + edge, "right") for edge in (0, SLOT + period.led - 1)
    )
    days = local_days(entries.moments, period.zone)
    within = [(first == phase) & (last == phase) for phase in range(len(starts) + 1)]
    return min(min(drift.drift_p(entries.counts[one], days[one]) for one in within) * len(within), 1.0)


def _drifts(prepared: Prepared, entries: _Entries, p: float) -> Finding:
    message = (
        f"The split changes with the time of entry ({spelled_p(p)}), so pooling the units would mistake "
        "early against late for an effect. If that was not planned, find where units are lost. If it was a "
        "ramp, check these against its records, and put them in [assignments] in place of any `split`: "
        f"phases = {toml_value(_phases(prepared, entries))}"
    )
    return Finding(CODE, "invalid", None, message)


def _phases(prepared: Prepared, entries: _Entries) -> list[dict[str, object]]:
    zone = prepared.plan.period.zone
    cuts = drift.changes(entries.counts, local_days(entries.moments, zone), CHECK_ALPHA)
    if cuts:  # a slot in which the split changed would pass for a phase of its own
        entries = _to_the_second(prepared, entries, entries.moments[[*cuts, *(cut - 1 for cut in cuts)]])
        cuts = drift.changes(entries.counts, local_days(entries.moments, zone), CHECK_ALPHA)
    starts = [values.instant(values.day_of(entries.moments[0], zone), zone)]
    for following in [*entries.moments[cuts], np.inf][1:]:
        between = (entries.moments >= starts[-1]) & (entries.moments < following)
        stretch = _Entries(entries.moments[between], entries.counts[between])
        if drift.drift_p(stretch.counts, local_days(stretch.moments, zone)) < CHECK_ALPHA:
            starts.append(_roundest(stretch, zone))
    phases: list[dict[str, object]] = []
    for start, end in pairwise([*starts, np.inf]):
        split = drift.round_split(entries.counts[(entries.moments >= start) & (entries.moments < end)].sum(0))
        shares = [int(share) if share.is_integer() else share for share in split.tolist()]
        phases.append(
            {
                "start": _written(int(start), zone),
                "split": dict(zip(prepared.variants.labels, shares, strict=True)),
            }
        )
    return phases


def _to_the_second(prepared: Prepared, entries: _Entries, slots: Array) -> _Entries:
    """The same entries, but second by second within these slots."""
    slot = slot_of(f"(__since + {prepared.plan.period.lead})")
    fine = _entries(prepared, SECOND, f"{slot} IN ({', '.join(map(str, slots // SLOT))})")
    rest = ~np.isin(entries.moments, slots)
    moments = np.concatenate([entries.moments[rest], fine.moments])
    order = np.argsort(moments)
    return _Entries(moments[order], np.vstack([entries.counts[rest], fine.counts])[order])


def _roundest(entries: _Entries, zone: str) -> int:
    """The roundest moment at which the split could have changed."""
    best, plausible = drift.plausible_changes(entries.counts)
    likeliest = int(entries.moments[best])
    day = values.day_of(likeliest, zone)
    midnight = values.instant(day, zone)
    for step in (values.just_after(day, zone) - midnight, HOUR, SLOT, MINUTE):
        below = likeliest - (likeliest - midnight) % step
        for moment in sorted((below, below + step), key=lambda one: abs(one - likeliest)):
            if moment <= entries.moments[-1] and plausible[entries.moments.searchsorted(moment)]:
                return moment
    return likeliest


def _written(moment: int, zone: str) -> date | datetime:
    time = values.local(moment, zone).replace(tzinfo=None)
    return time.date() if values.instant(time.date(), zone) == moment else time


def in_segments(name: str, labels: list[str], units: Array) -> tuple[Check, list[bool], list[Finding]]:
    """`units` is segment × arm × phase. Says which segments hold the arms in the experiment's own shares."""
    shares = divide(units.sum(0), units.sum((0, 1)))
    expected = units.sum(1) @ shares.T
    p_values = [min(_p(*pair) * len(units), 1.0) for pair in zip(units.sum(2), expected, strict=True)]
    sound = [p >= CHECK_ALPHA for p in p_values]
    check = _check(f"the arms' sizes by {name}", min(p_values))
    check.code = "segment_imbalance"
    failed = [label for label, passed in zip(labels, sound, strict=True) if not passed]
    message = (
        f"By {name}, the arms are out of proportion in {listing(failed)} ({spelled_p(min(p_values))}), which "
        "get no effects: treatment may have chosen who is in them. Segment by what was settled before "
        "assignment. If this was, find where units are lost."
    )
    return check, sound, [Finding("segment_imbalance", "warning", None, message)] if failed else []
