"""The analysis, from start to finish."""

from datetime import date, datetime

import numpy as np

from undilute import progress
from undilute.analysis import audits, checks, days, effects, segments, triggers, verdicts, whales
from undilute.analysis.effects import Row
from undilute.analysis.methods import TriggerUse, headline_of, method, methods_of
from undilute.analysis.metrics import Setup, set_up
from undilute.analysis.prepared import Prepared, prepare
from undilute.analysis.stratify import with_platform_weights
from undilute.analysis.summary import Gaps, Method, Summariser, Summary
from undilute.analysis.verdicts import Doubts, Look
from undilute.checks import assumptions, covariates, ratios, split
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.records import Answer, Effect
from undilute.spec.models import Experiment

_OUT_OF_PROPORTION = (
    "The arms are out of proportion here, so treatment may have chosen who is in this segment."
)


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


def _look(prepared: Prepared) -> Look:
    analysis, units = prepared.experiment.analysis, int(prepared.units.sum())
    waiting, has_end = prepared.ending.waiting, prepared.plan.period.end is not None
    if not (waiting or has_end) and analysis.planned_units and units < analysis.planned_units:
        waiting = f"The experiment has {units:,} of its {analysis.planned_units:,} planned units."
    return Look(analysis.alpha, analysis.sequential, analysis.planned_units, waiting, units, has_end)


class _Analysis:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.experiment, self.analysis = (
            prepared,
            prepared.experiment,
            prepared.experiment.analysis,
        )
        self.summariser = Summariser(prepared)
        self.look, self.doubts = _look(prepared), Doubts()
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
        answer.progress = self.prepared.ending.progress
        answer.checks, answer.findings = split.review(self.prepared)
        answer.findings += audits.audit(self.prepared) + verdicts.strict_guardrails(self.experiment)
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
        invalid = verdicts.invalidated(self.prepared.variants.labels[1:], answer.findings)
        answer.verdicts = invalid or verdicts.decide(self.experiment, rows, self.doubts, self.look)
        return answer

    def _everyone(self, setups: list[Setup], methods: dict[str, list[Method]]) -> list[Row]:
        """One query gives every metric's rows, its headline without the trigger, and who a mean counts."""
        questions = {
            setup.name: checks.counted(setup, one.recipe)
            for setup in setups
            for one in methods[setup.name]
            if one.name == "adjusted" and setup.outcome.kind == "mean"
        }
        plain = {one.name: method(headline_of(one), one, TriggerUse(), self.analysis.theta) for one in setups}
        asked = {name: [*own, plain[name]] for name, own in methods.items()}
        summaries = self.summariser.by_metric(asked | {"": [one.method for one in questions.values()]})
        self._check_means(list(questions.values()), summaries.pop(""))
        untriggered = {name: own.pop() for name, own in summaries.items()}
        rows = effects.rows_of(setups, summaries, self.look.bound, [None])
        finite = [setup for setup in setups if summaries[setup.name][0].finite]
        found, findings = covariates.review(finite, untriggered)
        self.answer.checks += found
        self.answer.findings += findings
        for setup in setups:
            if setup in finite:
                self._check_metric(setup, summaries[setup.name], rows[setup.name])
            else:
                self.answer.findings.append(effects.infinite(setup))
            self.answer.effects += [row.effect for row in rows[setup.name]]
        return [row for own in rows.values() for row in own]

    def _check_means(self, questions: list[checks.Question], summaries: list[Summary]) -> None:
        suspects = checks.suspects(summaries)
        for question, summary in zip(questions, summaries, strict=True):
            found = checks.answer(question, summary, self.analysis.alpha) if summary in suspects else []
            if finding := checks.failure(found, question.meaning):
                self.answer.checks += found
                self.answer.findings.append(finding)
            reason = f"Treatment changed which units {question.metric} averages, so it cannot decide."
            self.doubts.blocked |= {
                (one.metric or "", one.variant or ""): reason for one in found if not one.passed
            }

    def _check_metric(self, setup: Setup, summaries: list[Summary], rows: list[Row]) -> None:
        by_name = {summary.method.name: summary for summary in summaries}
        if setup.spec.where and all(row.effect.se is None for row in rows):
            self.answer.findings += audits.unmatched_where(self.prepared, setup.name)
        if setup.outcome.kind == "ratio":
            blocked, findings = ratios.review(setup, by_name["adjusted"])
            self.doubts.blocked |= {(setup.name, variant): reason for variant, reason in blocked.items()}
            self.answer.findings += findings
        disagreeing = whales.report(setup, by_name, rows, self.look.bound, self.answer)
        if setup.name not in self.experiment.deciding:
            return
        for row in rows:
            if row.effect.method == "adjusted" and row.arm in disagreeing:
                reason = f"The largest units moved differently, so {setup.name} is judged on `adjusted`."
                self.doubts.instead.setdefault(row.key, (row, reason))
            if row.effect.headline and (
                doubt := assumptions.doubt(self.experiment, row, rows, self.answer.checks)
            ):
                name = "adjusted" if row.arm in disagreeing else row.effect.method
                [plain] = self.summariser.summarise([method(name, setup, TriggerUse(), self.analysis.theta)])
                own = effects.rows_of([setup], {setup.name: [summaries[0], plain]}, self.look.bound, [None])
                *_, judged = (one for one in own[setup.name] if one.arm == row.arm)
                self.doubts.instead[row.key] = judged, doubt

    def _segments(self, by: tuple[str, ...], setups: list[Setup], methods: dict[str, list[Method]]) -> None:
        grouping, names, findings = segments.group(self.prepared, by)
        skipped = ("outside",) if self.analysis.methods else ("outside", "cuped")
        kept = {name: [one for one in own if one.name not in skipped] for name, own in methods.items()}
        summaries = self.summariser.by_metric(kept, grouping)
        units = summaries[setups[0].name][0].moments[0].count
        labels = [", ".join(one.values()) for one in names if one]
        check, sound, imbalance = split.in_segments(grouping.name, labels, units)
        rows = effects.rows_of(setups, summaries, self.look.bound, names)
        unsound = [one for one, passed in zip(names, sound, strict=True) if not passed]
        found = [
            _withheld(row.effect) if row.effect.segment in unsound else row.effect
            for own in rows.values()
            for row in own
        ]
        self.answer.effects += found
        self.answer.checks.append(check)
        self.answer.findings += findings + imbalance
        self.answer.differences += segments.differences(
            found, by, self.look.bound.score(np.array([self.look.units]))[0]
        )


def _withheld(effect: Effect) -> Effect:
    kept = "metric", "variant", "segment", "method", "headline", "estimand", "control_units", "variant_units"
    return Effect(**{name: getattr(effect, name) for name in kept}, unavailable=_OUT_OF_PROPORTION)
