"""Pydantic's errors, reworded to name the key and the fix."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from undilute.errors import suggestion

_UNION_BRANCH = re.compile(
    r"^(function-|constrained-|list\[|dict\[|tuple\[|bool$|int$|float$|str$|datetime$|date$|Bins$|\[key\]$)"
)


def explain_invalid(error: ValidationError, root: type[BaseModel]) -> str:
    # A misspelt key also makes its twin missing, and our own messages say more than a type's.
    first = {"extra_forbidden": 0, "value_error": 1}
    problem = min(error.errors(include_url=False), key=lambda problem: first.get(problem["type"], 2))
    path = [str(part) for part in problem["loc"] if not _UNION_BRANCH.match(str(part))]
    context = problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden":
            reason = f"unknown key. {suggestion(path[-1], _keys(root, path[:-1]))}"
        case "value_error":
            reason = str(context["error"])
        case "missing":
            reason = "this key is required."
        case "too_long" | "string_too_long":
            reason = f"too long: the limit is {context['max_length']:,}."
        case "model_type" | "dict_type":
            reason = "this must be a table of keys."
        case _:
            reason = f"{problem['msg']}, not {str(problem['input'])[:60]!r}."
    return f"{'.'.join(path) or 'spec'}: {reason}"


def _keys(model: type[BaseModel], path: list[str]) -> list[str]:
    for part in path:
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)
