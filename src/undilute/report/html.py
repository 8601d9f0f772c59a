"""The report as one HTML file, and the shorter view for notebooks."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from undilute.records import Answer
from undilute.report import words
from undilute.report.sections import grouped, sections
lazy from undilute.report import charts

_TITLES = {
    "analysis": "Experiment",
    "comparison": "Interleaving test",
    "calibration": "Calibration",
    "plan": "Plan",
}
_DECISIONS = {
    "ship": "✔ Ship",
    "do_not_ship": "✘ Do not ship",
    "keep_running": "… Keep running",
    "inconclusive": "? Inconclusive",
    "invalid": "⚠ Invalid",
}
_HEADINGS = {
    "effects": "Effects",
    "steps": "Funnels",
    "rankers": "Rankers",
    "trigger": "Where the feature fired, and overall",
    "segments": "Segments",
    "strata": "Strata",
    "days": "Over time",
    "calibration": "How each method fares on your data",
    "plan": "What it takes",
}


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("undilute.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"decisions": _DECISIONS, "headings": _HEADINGS}
    environment.filters["printable"] = words.printable
    return environment


def _render(template: str, answer: Answer, **more: object) -> str:
    title = answer.name or _TITLES[answer.kind]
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
            (chart.title, _inline(charts.image(charts.draw([chart]), "svg"), f"{topic}{i}"))
            for i, chart in enumerate(some)
        ]
        for topic, some in grouped(charts.charts(answer), lambda chart: chart.topic).items()
    }
    return _render(
        "page.html", answer, topics=grouped(sections(answer), lambda section: section.topic), charts=drawn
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
