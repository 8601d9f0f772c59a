"""The analysis, from start to finish."""

from datetime import date, datetime

import numpy as np

from undilute import progress
from undilute.analysis import audits, checks, days, effects, segments, triggers, verdicts, whales
from undilute.analysis.effects import Row
from undilute.analysis.methods import methods_of
from undilute.analysis.metrics import Setup, set_up
from undilute.analysis.prepared import Prepared, prepare
from undilute.analysis.stratify import with_platform_weights
from undilute.analysis.summary import Gaps, Method, Summariser, Summary
from undilute.analysis.verdicts import Look
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.records import Answer
from undilute.spec import values
from undilute.spec.models import Experiment

_CHECKS = ""  # no metric has this name


def analyse(engine: Engine, experiment: Experiment, as_of: date | datetime | None) -> Answer:
    if experiment.analysis.sequential and not experiment.analysis.planned_units:
        raise UndiluteError(
            "analysis.planned_units: `sequential` needs it, fixed in advance. `undilute plan` prints it."
        )
    experiment = with_platform_weights(engine, experiment)
    prepared = prepare(engine, experiment, as_of, trusting=True)
    try:
        return _Analysis(prepared).run()
    except Gaps:
        engine.log.clear()
        return _Analysis(prepare(engine, experiment, as_of, bound=prepared.bound)).run()


def _before_end(prepared: Prepared) -> bool:
    """By `as_of`, or else the logs. Never by the clock, so that a rerun gives the same verdict."""
    period = prepared.plan.period
    if period.end is None:
        return period.as_of is not None
    if period.as_of is not None:
        return period.as_of < period.end
    return prepared.latest is not None and values.end_of_day(prepared.latest, period.zone) < period.end


class _Analysis:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.experiment, self.analysis = (
            prepared,
            prepared.experiment,
            prepared.experiment.analysis,
        )
        self.summariser = Summariser(prepared)
        options = self.analysis.alpha, self.analysis.sequential, self.analysis.planned_units
        self.look = Look(*options, _before_end(prepared), float(prepared.units.sum()))
        self.blocked: set[tuple[str, str]] = set()
        labels = prepared.variants.labels
        self.answer = Answer(name=self.experiment.name, control=labels[0])
        self.answer.units = dict(zip(labels, prepared.units.tolist(), strict=True))
        self.answer.settings = {
            "alpha": self.analysis.alpha,
            "sequential": self.analysis.sequential,
            "primary": self.experiment.primary,
            "before_end": self.look.before_end,
            "lower_is_better": [name for name, metric in self.experiment.metrics.items() if metric.sign < 0],
        }

    def run(self) -> Answer:
        answer = self.answer
        answer.findings += audits.sample_ratio(self.prepared) + audits.audit(self.prepared)
        answer.findings += verdicts.strict_guardrails(self.experiment)
        progress.step("Comparing the arms")
        setups = set_up(self.prepared)
        review = triggers.review(self.summariser, setups)
        answer.coverage = review.coverage
        answer.checks += review.checks
        answer.findings += review.findings
        methods = {setup.name: methods_of(setup, review.uses[setup.name], self.analysis) for setup in setups}
        rows = self._everyone(setups, methods)
        usable = [setup for setup in setups if effects.infinite(setup) not in answer.findings]
        for by in self.analysis.groupings:
            progress.step(f"Comparing within {' × '.join(by)}")
            self._segments(by, setups, methods)
        if self.analysis.daily:
            progress.step("Replaying each day")
            days.report(self.summariser, usable, review.uses, self.look.bound, answer)
        verdicts.correct(answer.effects, self.experiment.primary)
        leaking = verdicts.leaking_guardrails(self.experiment, answer.checks)
        answer.findings += leaking.values()
        invalid = verdicts.invalidated(self.prepared.variants.labels[1:], answer.findings)
        answer.verdicts = invalid or verdicts.decide(self.experiment, rows, self.blocked, leaking, self.look)
        return answer

    def _everyone(self, setups: list[Setup], methods: dict[str, list[Method]]) -> list[Row]:
        """One query gives every metric's rows and its routine checks."""
        questions = [
            question
            for setup in setups
            for method in methods[setup.name]
            if method.name == "adjusted"
            for question in checks.routine(setup, method.recipe)
        ]
        summaries = self.summariser.by_metric(methods | {_CHECKS: [one.method for one in questions]})
        self._check(questions, summaries.pop(_CHECKS))
        rows = effects.rows_of(setups, summaries, self.look.bound, [None])
        for setup in setups:
            own = {summary.method.name: summary for summary in summaries[setup.name]}
            if own["raw"].finite:
                whales.report(setup, own, rows[setup.name], self.look.bound, self.answer)
            else:
                self.answer.findings.append(effects.infinite(setup))
            self.answer.effects += [row.effect for row in rows[setup.name]]
        return [row for own in rows.values() for row in own]

    def _check(self, questions: list[checks.Question], summaries: list[Summary]) -> None:
        """One finding of each kind is enough for a metric."""
        suspects, raised = checks.suspects(summaries), set()
        for question, summary in zip(questions, summaries, strict=True):
            if summary not in suspects or (question.code, question.metric) in raised:
                continue
            found = checks.answer(question, summary, self.analysis.alpha)
            if finding := checks.failure(found, question.meaning):
                raised.add((question.code, question.metric))
                self.answer.checks += found
                self.answer.findings.append(finding)
            if question.code == "denominator_moved":
                self.blocked |= {(one.metric or "", one.variant) for one in found if not one.passed}

    def _segments(self, by: tuple[str, ...], setups: list[Setup], methods: dict[str, list[Method]]) -> None:
        grouping, names, findings = segments.group(self.prepared, by)
        kept = {
            name: [method for method in own if method.name != "cuped" or self.analysis.methods]
            for name, own in methods.items()
        }
        rows = effects.rows_of(setups, self.summariser.by_metric(kept, grouping), self.look.bound, names)
        found = [row.effect for own in rows.values() for row in own]
        self.answer.effects += found
        self.answer.findings += findings
        self.answer.differences += segments.differences(
            found, by, self.look.bound.score(np.array([self.look.units]))[0]
        )
