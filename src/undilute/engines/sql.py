"""The pieces that every query is written with."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Stage:
    """A named query over other stages. One that is `kept` is read again, so it is stored if it can be."""

    name: str
    about: str
    sql: str
    inputs: tuple[Stage, ...] = ()
    kept: bool = False

    def __str__(self) -> str:
        return self.name


def in_order(stages: Iterable[Stage]) -> list[Stage]:
    """These stages, each after all that it reads."""
    return list(dict.fromkeys(one for stage in stages for one in (*in_order(stage.inputs), stage)))


def with_stages(stages: dict[str, str], sql: str, hint: str = "") -> str:
    named = ",\n".join(f"{name} AS {hint}(\n{stage}\n)" for name, stage in stages.items())
    return f"WITH {named}\n{sql}" if stages else sql


def select(columns: dict[str, str], source: object, *clauses: str) -> str:
    """SELECT each expression AS its key, one to a line."""
    listed = ",\n  ".join(sql if sql == name else f"{sql} AS {name}" for name, sql in columns.items())
    return "\n".join([f"SELECT\n  {listed}", f"FROM {source}", *filter(None, clauses)])


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def nested(sql: str, alias: str) -> str:
    """The alias gets an underscore, since on BigQuery it would hide a user's column of its name."""
    return f"(\n{sql}\n) AS _{alias}"


def group_by(keys: list[str]) -> str:
    return f"GROUP BY {', '.join(keys)}" if keys else ""


def grouped(keys: dict[str, str], columns: dict[str, str], source: object) -> str:
    """By position, since engines differ in whether a key's name means its column or its alias."""
    return select(keys | columns, source, group_by([str(place + 1) for place in range(len(keys))]))


def when(condition: str, value: str, otherwise: str | None = None) -> str:
    return f"CASE WHEN {condition} THEN {value}{f' ELSE {otherwise}' if otherwise else ''} END"


def flag(condition: str) -> str:
    return when(condition, "1", "0")
