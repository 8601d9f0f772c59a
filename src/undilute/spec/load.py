"""Reading a spec from a file or a dict, and writing its values back as TOML."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
lazy import tomlkit

from undilute.errors import UndiluteError
from undilute.output import expanded
from undilute.spec import include
from undilute.spec.models import Experiment

Spec = Experiment | Mapping[str, Any] | str | os.PathLike[str]


def load(spec: Spec) -> Experiment:
    """With what it includes, and only the metrics that it chooses."""
    if isinstance(spec, Experiment):
        return spec.narrowed()
    if not isinstance(spec, Mapping | str | os.PathLike):
        raise UndiluteError(
            "A spec is a TOML file's path, a dict or an Experiment. Pass frames in `tables=`."
        )
    path = None if isinstance(spec, Mapping) else expanded(spec)
    merged = include.Merged(path.parent if path else Path())
    if isinstance(spec, Mapping):
        merged.add({str(key): value for key, value in spec.items()}, None)
    elif path:
        merged.add(include.read(path), path)
    with in_its_file(path, merged.origins):
        experiment = Experiment(**merged.keys)
    experiment._file, experiment._origins, experiment._files = path, merged.origins, merged.files
    return experiment.narrowed()


@contextmanager
def in_its_file(spec: Path | None, origins: Mapping[str, Path | None]) -> Iterator[None]:
    """Put the file that holds the key in front of an error that begins with a key."""
    try:
        yield
    except UndiluteError as error:
        said = str(error).replace(": where: ", ".where: ", 1)
        holders = [key for key in origins if said.startswith((f"{key}:", f"{key}."))]
        with located(origins[max(holders, key=len)] if holders else spec):
            raise


@contextmanager
def located(place: object | None) -> Iterator[None]:
    """Put the file or key in front of an error raised inside."""
    try:
        yield
    except UndiluteError as error:
        if place is None:
            raise
        raise UndiluteError(f"{place}: {error}") from None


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
    return tomli_w.dumps(experiment.whole.model_dump(exclude_defaults=True))
