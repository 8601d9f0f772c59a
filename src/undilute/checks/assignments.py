"""Findings about the assignments: rows and units that were left out, or that should not be there."""

from collections.abc import Iterator

import numpy as np

from undilute.errors import listing
from undilute.records import Finding
from undilute.sources.variants import MANY_UNITS, Variants, is_many
from undilute.spec import values
from undilute.spec.values import MINUTE
from undilute.spelling import counted, left_out, verb
from undilute.units.building import Units
from undilute.units.plan import Status


def audit(units: Units) -> list[Finding]:
    checks = _repeated_ids, _piles, _unplanned, _multiple_variants, _outside_window, _follow_up
    return [*labels(units.plan.variants), *(finding for check in checks for finding in check(units))]


def labels(variants: Variants) -> Iterator[Finding]:
    if rows := variants.unusable:
        message = (
            f"{counted(rows, 'row')} of the assignments {verb(rows, 'lacks', 'lack')} a unit, a variant or a "
            f"time, and {left_out(rows)}. If that is not random, fix the logging."
        )
        yield Finding("unusable_assignments", "warning", None, message)
    for spellings in (same for same in variants.spellings if len(same) > 1):
        message = f"The labels {listing(spellings)} are counted as one variant. Rename them if they are not."
        yield Finding("labels_merged", "warning", None, message)


def _repeated_ids(units: Units) -> Iterator[Finding]:
    if found := units.plan.sources.repeats:
        message = f"Values of {found.column!r} repeat. If those were randomised, name it as `unit` (--unit)."
        if found.randomised:
            message = (
                f"Values of {found.column!r} repeat, each within one variant, so those were randomised and "
                "not the rows. Every interval is too narrow until you name that column as `unit` (--unit)."
            )
        yield Finding("repeated_ids", "invalid" if found.randomised else "info", None, message)


def _piles(units: Units) -> Iterator[Finding]:
    plan = units.plan
    enough = values.spelled_duration(-(-(plan.found_pile + plan.lead) // MINUTE) * MINUTE)
    message = (
        f"Triggers pile up within {enough} before their unit's assignment. If those requests were treated, "
        f'their effect is missing: give the assignments a `lead`, which "{enough}" would cover. If no '
        'request is treated before its assignment is logged, say so with `lead = "0s"`.'
    )
    if plan.pile:
        message = (
            "Many triggers are logged just before their unit's assignment, as if by the same request. "
            f"Their events count from a trigger up to {values.spelled_duration(plan.pile + plan.lead)} "
            "before it."
        )
    if plan.found_pile:
        yield Finding("trigger_before_assignment", "info" if plan.pile else "invalid", None, message)


def _unplanned(units: Units) -> Iterator[Finding]:
    by_status, strays = units.enrolled.by_status, units.plan.variants.strays
    if strays:
        count = sum(strays.values())
        rows = f"{counted(count, 'row')} of the assignments {verb(count, 'is', 'are')} in {listing(strays)}"
        yield Finding(
            "unplanned_units", "info", None, f"{rows}, which the plan gives no share, and {left_out(count)}."
        )
    if count := int(by_status[Status.UNPLANNED].sum()):
        message = (
            f"{counted(count, 'unit')} entered before the first phase, or in an arm that is planned at 0"
        )
        if is_many(count, by_status.sum()):
            advice = (
                "Correct `phases` or, if they are no part of this experiment, leave them out with `where`."
            )
            yield Finding("unplanned_units", "invalid", None, f"{message}. {advice}")
        else:
            yield Finding("unplanned_units", "info", None, f"{message}, and {left_out(count)}.")


def _multiple_variants(units: Units) -> Iterator[Finding]:
    by_status, several, planned = (
        units.enrolled.by_status,
        units.enrolled.several,
        units.plan.variants.planned,
    )
    tied, share = by_status[Status.TIED].sum(), several / by_status.sum()
    # Those left out are the most active units, and come equally from arms of unequal size.
    invalid = share > MANY_UNITS or (tied and not np.allclose(planned, planned[0, 0]))
    dropped = f", and {tied:,} with no earliest {left_out(tied)}" if tied else ""
    message = (
        f"{counted(several, 'unit')} ({share:.2%}) {verb(several, 'was', 'were')} seen in several variants: "
        f"{several - tied:,} {verb(several - tied, 'stays in its', 'stay in their')} "
        f"earliest{dropped}. Check that assignment is sticky, and that `unit` is what was randomised. If a "
        "ramp or a new draw moved units between arms, keep only the rows of its last phase, with `where`."
    )
    if several:
        yield Finding("multiple_variants", "invalid" if invalid else "warning", None, message)


def _outside_window(units: Units) -> Iterator[Finding]:
    plan, first = units.plan, units.enrolled.first
    if late := plan.variants.late:
        rows = f"{counted(late, 'row')} of the assignments {verb(late, 'comes', 'come')}"
        message = f"{rows} after the window's end, and {left_out(late)}."
        yield Finding("late_assignments", "info", None, message)
    if plan.span.start is not None and first is not None and first + plan.lead + plan.pile < plan.span.start:
        message = "Some units were assigned before the window's start. Their events count from the start"
        if plan.assignments.measures:
            message += ", but every row of the assignments counts. To cut those too, read them as [events]"
        yield Finding(
            "early_assignments", "warning" if plan.assignments.measures else "info", None, f"{message}."
        )


def _follow_up(units: Units) -> Iterator[Finding]:
    plan, waiting = units.plan, units.enrolled.by_status[Status.STILL_FOLLOWED].sum()
    own = f" of {listing(plan.metrics)}" if len(plan.metrics) < len(units.experiment.chosen) else ""
    length = values.spelled_duration(plan.span.wait)
    message = f"{counted(waiting, 'unit')} {verb(waiting, 'has', 'have')} not been followed for {length}"
    message += f", and {left_out(waiting)}{own}."
    message += f" That leaves {units.table.units.sum():,}."
    if plan.matured != plan.span.stop:
        message += (
            f" The logs are complete through {plan.ending.progress.through}; if they hold every row up "
            "to a later day, give that as their `through`."
        )
    if waiting:
        yield Finding("incomplete_follow_up", "info", None, message)
