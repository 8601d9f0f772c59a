"""The spec. docs/spec.md describes every key."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from undilute import limits
from undilute.errors import UndiluteError, listing, suggestion
from undilute.output import expanded
from undilute.spec import consistency, values
from undilute.spec.fields import (
    Delay,
    Duration,
    Expression,
    Label,
    Moment,
    Name,
    Quantile,
    Weight,
    Weights,
    known_encoding,
    known_zone,
    listed,
    path_as_text,
    rising,
    two_arms,
)
lazy from undilute.spec.messages import explain_invalid

PER_UNIT = ("sum", "count", "distinct", "mean", "max", "min")
KINDS = (*PER_UNIT, "any", "funnel", "ratio", "ratio_of")
AUTO_QUANTILES = (0.5, 0.75, 0.9, 0.97)


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Source(Model):
    table: Annotated[Name, BeforeValidator(path_as_text)] | None = None
    query: Annotated[str, Field(min_length=1, max_length=limits.SPEC_BYTES)] | None = None
    folder: Name | None = None  # that its paths are relative to, from the spec's own
    unit: Name | None = None
    time: Name | None = None
    session: Name | None = None
    id: Name | None = None
    where: Expression | None = None
    through: Moment | None = None
    resolution: Duration | None = None
    fill: dict[Name, bool | int | float | str | datetime | date] = {}
    sheet: Name | Annotated[list[Name], Field(min_length=1, max_length=limits.SOURCES)] | None = None
    encoding: Annotated[Name, AfterValidator(known_encoding)] | None = None
    decimal: Literal[".", ","] | None = None
    date_format: Name | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.table is None) == (self.query is None):
            raise ValueError("Give exactly one of `table` and `query`.")
        if self.resolution and not self.time:
            raise ValueError("`resolution` describes `time`, so name that column too.")
        return self

    def folder_from(self, spec_folder: Path) -> Path:
        return spec_folder / expanded(self.folder or "")

    @property
    def ids(self) -> list[str]:
        """The columns that name things, and so must keep their spelling."""
        return list(filter(None, (self.unit, self.session, self.id, getattr(self, "variant", None))))


class Phase(Model):
    start: Moment
    split: Annotated[dict[Label, Weight], Field(min_length=1)]

    @model_validator(mode="after")
    def _someone(self) -> Self:
        if not any(self.split.values()):
            raise ValueError("Give some variant a share above 0.")
        return self


class Assignments(Source):
    variant: Name | None = None  # `plan` and `calibrate` need none
    control: Label | None = None
    split: Annotated[dict[Label, Weight], AfterValidator(two_arms)] | None = None
    phases: Annotated[list[Phase], Field(min_length=1, max_length=limits.PHASES)] | None = None
    lead: Delay | None = None
    totals: dict[Label, Annotated[int, Field(gt=0, le=limits.TOTAL_UNITS)]] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.split and self.phases:
            raise ValueError("Give `split` or `phases`, not both.")
        if (self.phases or self.lead) and not self.time:
            raise ValueError(
                "`phases` and `lead` need the moment of assignment, so name its column as `time`."
            )
        if self.phases:
            two_arms({name: 1 for phase in self.phases for name, share in phase.split.items() if share})
        return self

    @property
    def splits(self) -> list[dict[str, float]]:
        """Each phase's planned split. Empty if none is declared."""
        if self.phases:
            return [phase.split for phase in self.phases]
        return [self.split] if self.split else []

    def control_among(self, labels: list[str]) -> str | None:
        """Control is never guessed by sort order: it is named, or the only label that is control, A or 0."""
        wanted = ("control", "a", "0") if self.control is None else (values.label_key(self.control),)
        found = [label for label in labels if values.label_key(label) in wanted]
        return found[0] if len(found) == 1 else None


class Window(Model):
    start: Moment | None = None
    end: Moment | None = None
    history: Duration | None = None
    follow: Duration | None = None
    timezone: Annotated[str, AfterValidator(known_zone)] = "UTC"

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        zone = self.timezone
        if self.start and self.end and values.instant(self.start, zone) >= values.instant(self.end, zone):
            raise ValueError("`end` must come after `start`. It is exclusive.")
        return self


class Trigger(Model):
    when: Expression
    events: Name | None = None
    scope: Literal["user", "session"] = "user"


class Strata(Model):
    by: Name = "history"
    quantiles: Annotated[list[Quantile], AfterValidator(rising), Field(max_length=limits.STRATA)] | None = (
        None
    )
    cuts: Annotated[list[float], AfterValidator(rising), Field(max_length=limits.STRATA)] | None = None
    weights: Weights | None = None
    typical_weights: Weights | None = None
    population: Name | None = None
    folder: Name | None = None  # that `population` is relative to

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quantiles is not None and self.cuts is not None:
            raise ValueError("Give `quantiles` or `cuts`, not both.")
        if self.weights is not None and self.population is not None:
            raise ValueError("Give `weights` or `population`, not both.")
        return self

    @property
    def is_cut(self) -> bool:
        return self.by == "history" or self.cuts is not None or self.quantiles is not None


def _auto(value: object) -> object:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'Write "auto", or a table like {{ by = "{value}" }}.')
    return {} if value == "auto" else value


class Step(Model):
    """Of a funnel."""

    events: Name | None = None
    where: Expression | None = None


def _step(value: object) -> object:
    return value if isinstance(value, dict | Step) else {"where": value}


class Metric(Model):
    events: Name | None = None
    per: Literal["session"] | None = None
    sum: Expression | None = None
    count: Expression | None = None
    any: Expression | None = None
    mean: Expression | None = None
    max: Expression | None = None
    min: Expression | None = None
    ratio: Annotated[list[Expression], Field(min_length=2, max_length=2)] | None = None
    distinct: Expression | None = None
    funnel: (
        Annotated[list[Annotated[Step, BeforeValidator(_step)]], Field(min_length=2, max_length=limits.STEPS)]
        | None
    ) = None
    ratio_of: Annotated[list[Name], Field(min_length=2, max_length=2)] | None = None
    quantile: Quantile | tuple[Expression, Quantile] | None = None
    at_least: float | None = None
    follow: Duration | None = None
    after: Delay | None = None
    where: Expression | None = None
    covariates: Annotated[list[Name], BeforeValidator(listed), Field(max_length=limits.COVARIATES)] = []
    cap: Annotated[Quantile | tuple[Quantile, Quantile], AfterValidator(rising)] | None = None
    cap_at: Annotated[float | tuple[float, float], AfterValidator(rising)] | None = None
    strata: Annotated[Strata, BeforeValidator(_auto)] | None = None
    focus: Literal["total", "typical"] = "total"
    trigger: bool | None = None
    better: Literal["higher", "lower"] = "higher"
    guardrail: Annotated[float, BeforeValidator(values.fraction)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _weights_beside_strata(cls, keys: Any) -> Any:
        """`weights` and `population` may stand next to `strata = "auto"`, which has no room for them."""
        if not isinstance(keys, dict) or not isinstance(strata := _auto(keys.get("strata")), dict):
            return keys
        moved = {key: keys[key] for key in ("weights", "population") if key in keys}
        return {key: value for key, value in keys.items() if key not in moved} | {"strata": strata | moved}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self._kinds) != 1:
            raise ValueError(
                f'Give exactly one of {listing(KINDS)}, or a `quantile` like ["latency", 0.95]; found '
                f"{listing(self._kinds)}."
            )
        if self.cap is not None and self.cap_at is not None:
            raise ValueError("Give `cap` or `cap_at`, not both.")
        for keys, reason in self._meaningless():
            if given := [key for key in keys if getattr(self, key) not in (None, "total")]:
                raise ValueError(f"`{given[0]}` has no meaning here: {reason}")
        if any(step.events is None for step in self.steps):
            raise ValueError(
                "A step of a funnel reads timed events, so give the metric or the step `events`."
            )
        return self

    def _meaningless(self) -> Iterator[tuple[tuple[str, ...], str]]:
        """The keys that the others rule out, and why."""
        if self.kind not in PER_UNIT:
            keys = ("at_least",) if self.kind == "quantile" else ("at_least", "quantile")
            yield keys, f"it takes a value for each unit, from one of {listing(PER_UNIT)}."
        if self.quantile is not None:
            yield ("at_least",), "a `quantile` is of the values themselves."
            yield ("cap", "cap_at", "focus"), "the largest values do not move a `quantile`."
        if self.at_least is not None or self.funnel:
            yield ("cap", "cap_at"), "each unit's value is yes or no."
        if self.distinct or self.funnel:
            yield ("per",), f"`{self.kind}` reads rows. To count sessions, use `distinct` on their id."
        if self.ratio_of:
            yield ("events", "where", "per"), "`ratio_of` takes that from the two metrics that it names."

    @property
    def _kinds(self) -> list[str]:
        over_rows = ["quantile"] if isinstance(self.quantile, tuple) else []
        return [kind for kind in KINDS if getattr(self, kind) is not None] + over_rows

    @property
    def kind(self) -> str:
        return self._kinds[0]

    @property
    def expressions(self) -> list[str]:
        """Over the rows of `events`."""
        if isinstance(self.quantile, tuple):
            return [self.quantile[0]]
        return [] if self.funnel or self.ratio_of else self.ratio or [getattr(self, self.kind)]

    @property
    def level(self) -> float | None:
        """Of its quantile."""
        return self.quantile[1] if isinstance(self.quantile, tuple) else self.quantile

    @property
    def steps(self) -> list[Step]:
        """Each with the source that it reads."""
        return [Step(events=step.events or self.events, where=step.where) for step in self.funnel or ()]

    @property
    def sources(self) -> set[str | None]:
        """That it reads itself. None is the assignments."""
        return {step.events for step in self.steps} if self.funnel or self.ratio_of else {self.events}

    @property
    def is_share(self) -> bool:
        return bool(self.any or self.funnel) or self.at_least is not None

    @property
    def adds_up(self) -> bool:
        """Whether it is a total over units, divided by their number."""
        return self.quantile is None and (self.is_share or self.kind in ("sum", "count", "distinct"))

    @property
    def uses_trigger(self) -> bool:
        """A guardrail is there for harm that nobody expected, so it looks everywhere unless told not to."""
        return self.guardrail is None if self.trigger is None else self.trigger

    @property
    def sign(self) -> int:
        return 1 if self.better == "higher" else -1


class Bins(Model):
    """A number to segment by."""

    by: Name
    quantiles: (
        Annotated[list[Quantile], AfterValidator(rising), Field(min_length=1, max_length=50)] | None
    ) = None
    cuts: Annotated[list[float], AfterValidator(rising), Field(min_length=1, max_length=50)] | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.quantiles is None) == (self.cuts is None):
            raise ValueError("Give one of `quantiles` and `cuts`.")
        return self


class LiftPrior(Model):
    mean: Annotated[float, BeforeValidator(values.fraction)] = 0.0
    sd: Annotated[float, BeforeValidator(values.fraction), Field(ge=1e-9)]


class Analysis(Model):
    alpha: Annotated[float, Field(ge=1e-9, le=0.5)] = 0.05
    primary: Name | None = None
    metrics: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)] | None = None
    segments: Annotated[
        list[Name | Bins | Annotated[list[Name | Bins], Field(min_length=1, max_length=3)]],
        BeforeValidator(listed),
        Field(max_length=limits.SEGMENTS),
    ] = []
    sequential: bool | Literal["anytime"] = False
    yearly_units: Annotated[int, Field(gt=0, le=10**15)] | None = None
    prior: Annotated[Name, BeforeValidator(path_as_text)] | dict[Name, LiftPrior] | None = None
    planned_units: Annotated[int, Field(gt=0, le=10**15)] | None = None
    theta: Literal["pooled", "control", "treatment"] = "pooled"
    methods: Annotated[list[str], BeforeValidator(listed)] = []
    daily: bool = False

    @property
    def groupings(self) -> list[dict[str, Bins | None]]:
        """Each way to segment: its columns, with the bins of those that have them."""
        found: list[dict[str, Bins | None]] = []
        for entry in self.segments:
            columns = entry if isinstance(entry, list) else [entry]
            grouping = dict((one, None) if isinstance(one, str) else (one.by, one) for one in columns)
            found += [] if any(list(grouping.items()) == list(one.items()) for one in found) else [grouping]
        return found


class MetricWindow(NamedTuple):
    """From a unit's assignment, in microseconds."""

    after: int
    follow: int | None


class Experiment(Model):
    """An experiment, with the same keys as its TOML file."""

    name: Label | None = None
    assignments: Assignments | None = None  # `plan` needs none
    window: Window = Field(default_factory=Window)
    events: dict[Name, Source] = Field({}, max_length=limits.SOURCES)
    attributes: dict[Name, Source] = Field({}, max_length=limits.SOURCES)
    trigger: Trigger | None = None
    metrics: dict[Name, Metric] = Field(min_length=1, max_length=limits.METRICS)
    analysis: Analysis = Field(default_factory=Analysis)
    _file: Path | None = PrivateAttr(None)
    _files: list[Path] = PrivateAttr([])  # with those that it includes
    _origins: dict[str, Path | None] = PrivateAttr({})
    _whole: Experiment | None = PrivateAttr(None)

    def __init__(self, /, **keys: Any) -> None:
        if "include" in keys:
            raise UndiluteError("include: pass a spec that has it as a file or a dict, not as an Experiment.")
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise UndiluteError(explain_invalid(error, Experiment)) from None
        self._check_names()
        consistency.check(self)
        if any(earlier >= later for earlier, later in pairwise(self.phase_starts)):
            raise UndiluteError("assignments.phases: each `start` must come after the one before.")

    def _check_names(self) -> None:
        readers = [
            (f"metrics.{name}", one) for name, metric in self.metrics.items() for one in metric.sources
        ]
        for key, source in [*readers, ("trigger", self.trigger.events if self.trigger else None)]:
            if source is not None and source not in self.events:
                raise UndiluteError(
                    f"{key}.events: there is no [events.{source}]. {suggestion(source, self.events)}"
                )
        prior = self.analysis.prior
        named = {
            "primary": [self.analysis.primary],
            "prior": prior if isinstance(prior, dict) else [],
            "metrics": self.analysis.metrics or [],
        }
        for key, name in ((key, name) for key, names in named.items() for name in names):
            if name is not None and name not in self.metrics:
                raise UndiluteError(
                    f"analysis.{key}: {name!r} is not a metric. {suggestion(name, self.metrics)}"
                )
        if self.analysis.primary and self.analysis.primary not in self.chosen:
            raise UndiluteError(f"analysis.metrics: add the primary metric, {self.analysis.primary!r}.")

    @property
    def chosen(self) -> list[str]:
        """The metrics that are reported. The parts of a `ratio_of` are measured whether or not they are."""
        return list(dict.fromkeys(self.analysis.metrics or self.metrics))

    def narrowed(self) -> Experiment:
        """Without the metrics and sources that the chosen ones do not need."""
        if self.analysis.metrics is None:
            return self
        metrics = {name: self.metrics[name] for name in (*self.chosen, *self.measured(self.chosen))}
        used = {*metric.sources for metric in metrics.values()} | {self.trigger and self.trigger.events}
        found = self.changed(
            metrics=metrics, events={name: one for name, one in self.events.items() if name in used}
        )
        found._whole = self.whole
        return found

    @property
    def whole(self) -> Experiment:
        """As it was written."""
        return self._whole.changed(analysis=self.analysis) if self._whole else self

    @property
    def spends_alpha(self) -> bool:
        return self.analysis.sequential is True and self.window.end is not None

    @property
    def primary(self) -> str | None:
        return self.analysis.primary or (self.chosen[0] if len(self.chosen) == 1 else None)

    @property
    def deciding(self) -> list[str]:
        """The metrics that the verdict reads. Until a primary is named, any of them may be."""
        return [
            name
            for name in self.chosen
            if self.primary in (None, name) or self.metrics[name].guardrail is not None
        ]

    def measured(self, names: Iterable[str]) -> list[str]:
        """The metrics whose rows these are made of: each itself, or the two that it is the ratio of."""
        return list(dict.fromkeys(*(self.metrics[name].ratio_of or [name]) for name in names))

    def window_of(self, name: str) -> MetricWindow:
        """A ratio of two metrics takes theirs, unless it has its own."""
        metric = self.metrics[name]
        if metric.ratio_of and not (metric.after or metric.follow):
            return self.window_of(metric.ratio_of[0])
        follow = metric.follow or self.window.follow
        return MetricWindow(
            values.duration(metric.after or "0s"), values.duration(follow) if follow else None
        )

    @property
    def by_window(self) -> dict[MetricWindow, list[str]]:
        """The metrics that share each window. The one that leaves out the fewest units comes first."""
        found: dict[MetricWindow, list[str]] = {}
        for name in self.chosen:
            found.setdefault(self.window_of(name), []).append(name)
        return dict(sorted(found.items(), key=lambda pair: pair[0].follow or pair[0].after))

    @property
    def phase_starts(self) -> list[int]:
        phases = self.assignments.phases if self.assignments else None
        return [values.instant(phase.start, self.window.timezone) for phase in phases or []]

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def files(self) -> list[Path]:
        return self._files

    @property
    def origins(self) -> dict[str, Path | None]:
        """The file that holds each key."""
        return self._origins

    @property
    def folder(self) -> Path:
        """What the spec's paths are relative to."""
        return self._file.parent if self._file else Path()

    def strata_of(self, metric: Metric) -> Strata | None:
        """`typical` makes strata of its own, unless it is given some."""
        wants_typical = metric.focus == "typical" or not {"typical", "all"}.isdisjoint(self.analysis.methods)
        return metric.strata or (Strata() if wants_typical and metric.level is None else None)

    def changed(self, **keys: Any) -> Experiment:
        return self.model_copy(update=keys)


def validated[SomeModel: Model](model: type[SomeModel], keys: dict[str, Any]) -> SomeModel:
    """A part of a spec on its own, with the same messages."""
    try:
        return model(**keys)
    except ValidationError as error:
        raise UndiluteError(explain_invalid(error, model)) from None
