"""Reading a spec from a file or a dict, and writing its values back as TOML."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
lazy import tomlkit

from undilute import limits
from undilute.errors import UndiluteError
from undilute.output import expanded
from undilute.spec.models import Experiment

Spec = Experiment | Mapping[str, Any] | str | os.PathLike[str]


def load(spec: Spec) -> Experiment:
    if isinstance(spec, Experiment):
        return spec
    if isinstance(spec, Mapping):
        return Experiment(**{str(key): value for key, value in spec.items()})
    if not isinstance(spec, str | os.PathLike):
        raise UndiluteError(
            "A spec is a TOML file's path, a dict or an Experiment. Pass frames in `tables=`."
        )
    path = expanded(spec)
    with located(path):
        experiment = Experiment(**_read(path))
    experiment._file = path
    return experiment


@contextmanager
def located(place: object | None) -> Iterator[None]:
    """Put the file or key in front of an error raised inside."""
    try:
        yield
    except UndiluteError as error:
        if place is None:
            raise
        raise UndiluteError(f"{place}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        limits.at_most(limits.SPEC_BYTES, path.stat().st_size, "bytes in the spec")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UndiluteError(f"cannot read the spec: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UndiluteError("the spec is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UndiluteError(f"the spec is not valid TOML: {error}.") from None


def toml_key(key: str) -> str:
    return tomlkit.key(key).as_string()


def toml_value(value: Any) -> str:
    """On one line, for users to paste."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_key(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return str(tomlkit.item(value).as_string())


def to_toml(experiment: Experiment) -> str:
    """tomlkit takes longer to write a whole spec than a small analysis takes to run."""
    return tomli_w.dumps(experiment.model_dump(exclude_defaults=True))
