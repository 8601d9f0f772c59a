"""What the verbs return: the records, with their printed, tabular, HTML and plotted forms."""

import csv
import io
import json
import os
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

lazy import pandas
lazy import polars
lazy from matplotlib.figure import Figure
lazy from pydantic import TypeAdapter

from undilute import output
from undilute.errors import UndiluteError, extra, suggestion
from undilute.records import FORMAT, Answer
lazy from undilute.report import charts, drawing, html, terminal

File = str | os.PathLike[str]
_MAIN_TABLE = {
    "analysis": "effects",
    "comparison": "effects",
    "calibration": "calibration",
    "plan": "plan",
    "review": "review",
}
_LEADING = ("experiment", "metric", "step", "label", "variant", "segment", "method", "headline")


@dataclass(kw_only=True, repr=False)
class Result(Answer):
    """Prints as a table and renders in a notebook. Its attributes are the sections of `to_dict()`."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is strict JSON: no NaN and no Infinity."""
        plain: dict[str, Any] = json.loads(self.to_json())
        return plain

    def to_json(self, path: File | None = None) -> str:
        sections = {name: _plain(value) for name, value in vars(self).items()}
        return self._saved(json.dumps({"format": FORMAT} | sections, indent=1, allow_nan=False), path)

    def to_html(self, path: File | None = None) -> str:
        """The report: one page that works offline."""
        return self._saved(html.page(self), path)

    def to_csv(self, path: File | None = None, section: str | None = None) -> str:
        """The effects, or another section.

        Text that a spreadsheet would run as a formula gets a leading '.
        """
        return self._saved(as_csv([self], section), path)

    def to_pandas(self, section: str | None = None) -> pandas.DataFrame:
        return extra("pandas", "pandas").DataFrame(self._rows(section))

    def to_polars(self, section: str | None = None) -> polars.DataFrame:
        frame: polars.DataFrame = extra("polars", "polars").DataFrame(
            self._rows(section), infer_schema_length=None
        )
        return frame

    def plot(self, path: File | None = None) -> Figure:
        """The report's charts as one Matplotlib figure, which is also saved if `path` is given."""
        figure = drawing.draw(charts.charts(self))
        if path is not None:
            output.write(path, drawing.image(figure, Path(path).suffix[1:].lower()), self.inputs)
        return figure

    def _saved(self, text: str, path: File | None) -> str:
        if path is not None:
            output.write(path, text, self.inputs)
        return text

    def _rows(self, section: str | None) -> list[dict[str, Any]]:
        lists = (field.name for field in fields(self) if isinstance(getattr(self, field.name), list))
        tables = [name for name in lists if name not in ("best", "inputs")]
        if section is not None and section not in tables:
            raise UndiluteError(f"A result has no table {section!r}. {suggestion(section, tables)}")
        rows = [_flat(_plain(record)) for record in getattr(self, section or _MAIN_TABLE[self.kind])]
        if self.kind not in ("analysis", "comparison"):
            return rows
        # So that many experiments' exports can be stacked.
        decisions = {one.variant: one.decision for one in self.verdicts}
        return [
            row | {"experiment": self.name, "decision": decisions.get(row.get("variant", ""))} for row in rows
        ]

    def __repr__(self) -> str:
        return terminal.text(self)

    def _repr_html_(self) -> str:
        return html.fragment(self)


def as_csv(results: list[Result], section: str | None = None) -> str:
    rows, text = [*result._rows(section) for result in results], io.StringIO()
    csv.writer(text).writerows(
        [map(output.as_text, row) for row in (*rows[:1], *(row.values() for row in rows))]
    )
    return text.getvalue()


def load(path: File) -> Result:
    """A result that `to_json` or --json saved."""
    results = load_all(path)
    if len(results) != 1:
        raise UndiluteError(f"{path} holds {len(results)} results, which only `review` takes together.")
    return results[0]


def load_all(path: File) -> list[Result]:
    try:
        saved = json.loads(output.expanded(path).read_bytes(), parse_constant=int)
        return [_opened(one, path) for one in (saved if isinstance(saved, list) else [saved])]
    except OSError as error:
        raise UndiluteError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError, KeyError, TypeError, RecursionError:
        raise UndiluteError(f"{path} is not a result saved by undilute with --json or to_json().") from None


def _opened(saved: dict[str, Any], path: File) -> Result:
    if saved["format"] > FORMAT:
        raise UndiluteError(
            f"{path} is in format {saved['format']}, from a later undilute. Upgrade to open it."
        )
    if not saved.keys() & _MAIN_TABLE.values():
        raise KeyError("effects")
    result = _reader().validate_python(saved)
    result.inputs.append(str(output.expanded(path).absolute()))
    return result


@cache
def _reader() -> TypeAdapter[Result]:
    return TypeAdapter(Result)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not hasattr(value, "__dataclass_fields__"):
        return value
    record = asdict(value)
    return {name: record[name] for name in _LEADING if name in record} | record


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """One value to a column: an interval takes two, and a segment becomes text."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if name == "ci" or name.endswith("_ci"):
            flat[f"{name}_low"], flat[f"{name}_high"] = value or (None, None)
        elif isinstance(value, dict):
            flat[name] = ", ".join(f"{key} = {item}" for key, item in value.items())
        elif name != "score_quantiles":
            flat[name] = " × ".join(value) if isinstance(value, list) else value
    return flat
