"""The report as one HTML file, and the shorter view for notebooks."""

import re
from collections import Counter
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from undilute.records import Answer
from undilute.report import answers, words
from undilute.report.sections import sections
from undilute.report.tables import grouped
lazy from undilute.report import charts, drawing
lazy from undilute.report.index import Entry

_TITLES = {
    "analysis": "Experiment",
    "comparison": "Interleaving test",
    "calibration": "Calibration",
    "plan": "Plan",
    "review": "Review of experiments",
}
_HEADINGS = {
    "effects": "Effects",
    "guardrails": "Guardrails",
    "pairs": "Between the variants",
    "chances": "Chances",
    "yearly": "In a year",
    "steps": "Funnels",
    "rankers": "Rankers",
    "segments": "Segments",
    "trigger": "Where the feature fired, and overall",
    "strata": "Strata",
    "days": "Over time",
    "calibration": "How each method fares on your data",
    "plan": "What it takes",
    "durations": "Other durations",
    "totals": "What shipped",
    "priors": "What lifts are usual",
}
_MARKS = {"good": "✔", "bad": "✘", "open": ""}


def _prose(text: str) -> Markup:
    """Names of keys are written in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words.printable(text)))))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("undilute.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"marks": _MARKS, "headings": _HEADINGS}
    environment.filters |= {"printable": words.printable, "prose": _prose}
    return environment


def _render(template: str, answer: Answer, **more: object) -> str:
    title = ": ".join(filter(None, [_TITLES[answer.kind], answer.name]))
    more |= {"opening": answers.opening(answer)}
    return (
        _templates()
        .get_template(template)
        .render(answer=answer, title=title, subtitle=words.subtitle(answer), **more)
    )


def fragment(answer: Answer) -> str:
    return _render(
        "notebook.html", answer, sections=[section for section in sections(answer) if section.brief]
    )


def page(answer: Answer) -> str:
    drawn = {
        topic: [
            (
                chart.title,
                _inline(drawing.image(drawing.draw([chart]), "svg"), f"{topic.replace(' ', '-')}{i}"),
            )
            for i, chart in enumerate(some)
        ]
        for topic, some in grouped(charts.charts(answer), lambda chart: chart.topic).items()
    }
    return _render(
        "page.html", answer, topics=grouped(sections(answer), lambda section: section.topic), charts=drawn
    )


def index(entries: list[Entry]) -> str:
    counts = Counter(entry.verdict.label.lower() for entry in entries)
    subtitle = ", ".join(f"{count} {label}" for label, count in counts.most_common())
    return (
        _templates()
        .get_template("index.html")
        .render(entries=entries, title="Experiments", subtitle=subtitle)
    )


def _inline(svg: bytes, prefix: str) -> Markup:
    """Matplotlib has escaped the labels. Inside a page the prologue must go, and ids must not repeat."""
    body = svg.decode()
    body = re.sub(
        r"<[^>]*>",
        lambda tag: re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}-", tag[0]),
        body[body.index("<svg") :],
    )
    return Markup(re.sub(r' xmlns(:\w+)?="[^"]*"', "", body, count=2))
