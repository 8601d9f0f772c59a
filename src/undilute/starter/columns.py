"""Which columns are a table's unit, variant, time and experiment. Each list has the likeliest first."""

import re

from undilute.sources.profiles import Profile, Profiled
from undilute.sources.tables import TIMES
from undilute.spec.values import label_key
from undilute.starter import names
from undilute.starter.names import words

MOST_ARMS = 12
SURE = 3  # a variant's score, where its name or its labels say so
_STICKY = 0.9  # of units keep their variant, even where assignment is faulty


def best_first(scores: dict[str, float]) -> list[str]:
    return sorted((name for name in scores if scores[name] > 0), key=lambda name: -scores[name])


def _is_index(column: Profile) -> bool:
    """Such as pandas saves, under no name."""
    return bool(re.fullmatch(r"(?i)column\d+|unnamed.*|_*index.*|level_0|row.?(num\w*)?|", column.name))


def is_row_number(file: Profiled, column: Profile) -> bool:
    if not (column.is_whole and column.distinct == file.rows):
        return False
    counts_up = file.rows > 100 and (column.high or 0) - (column.low or 0) < file.rows
    return _is_index(column) or (counts_up and not names.rank(column.name))


def may_be_id(file: Profiled, column: Profile) -> bool:
    is_typed = column.kind == "text" or (column.is_whole and not column.is_flag)
    return is_typed and column.distinct > 1 and not (is_time(column) or _is_index(column))


def is_named_id(column: Profile) -> bool:
    own = words(column.name)
    is_thing = names.PERSON.are_all(column.name) or names.CLUSTER.are_all(column.name)
    return bool(own) and (names.ID.has(own[-1]) or is_thing or names.SESSION.are_all(column.name))


def unit_score(column: Profile) -> float:
    """By its name. A count of users is no id, and neither is a kind of device."""
    name, has_id = column.name, names.ID.within(column.name)
    if not has_id and 1 < column.distinct <= MOST_ARMS and column.present > 100:
        return 0
    if names.PERSON.are_all(name) or (has_id and names.PERSON.within(name)):
        return 4 if {"user", "unit"} & {*words(name)} else 3
    return 1.5 if names.ID.are_all(name) or words(name) == ["id"] else 0


def units(file: Profiled, variant: Profile | None) -> list[str]:
    """A cluster whose rows all share their variant was what was randomised, whoever is in it."""
    scores = {}
    for column in (one for one in file.columns.values() if may_be_id(file, one) and one is not variant):
        score = unit_score(column) * column.present / file.rows
        if variant and variant.distinct * 3 < column.distinct < column.present:
            several, share = file.sticks(variant, column)
            if several >= 8 and share >= _STICKY and _is_beyond_chance(variant, several):
                score += 5 if names.CLUSTER.within(column.name) else 1 if score or share == 1 else 0
        scores[column.name] = score
    return best_first(scores)


def _is_beyond_chance(variant: Profile, several: int) -> bool:
    alike = sum((rows / variant.present) ** 2 for rows in variant.levels.values())
    return bool(alike**several < 1e-3 and alike < _STICKY)


def controls(labels: list[str]) -> list[str]:
    """The one that reads as control, if one does. Sort order is no evidence."""
    short = [label for label in labels if len(words(label)) <= 3]
    pair = short if len(labels) == len(short) == 2 else []
    for found in (
        [label for label in labels if label_key(label) in ("control", "a", "0", "false", "no", "none")],
        [label for label in labels if names.CONTROL.within(label)],
        [label for label in short if names.AS_BEFORE.has((words(label) or [""])[0])],
        [label for label in short if words(label)[:1] in (["no"], ["without"]) or words(label)[-1:] == ["a"]],
        [label for label in pair if label_key(label) == "c" or not names.TREATMENT.within(label)],
    ):
        if len(found) == 1:
            return found
    return []


def variant_scores(file: Profiled) -> dict[str, float]:
    few = [one for one in file.columns.values() if 2 <= len(one.levels) <= MOST_ARMS and not is_time(one)]
    scores = {one.name: _variant_score(file, one) for one in few if one.kind != "float" or one.is_whole}
    flags = [one for one in few if one.is_flag and one.name in scores][:20]
    for flag in flags:  # what happens only in one arm is the treatment being met, and not being assigned
        for other in (one for one in flags if one is not flag and file.is_only_within(flag, one)):
            scores[flag.name] -= 2
            scores[other.name] += 0.5
    return scores


def _variant_score(file: Profiled, column: Profile) -> float:
    name, labels = column.name, list(column.levels)
    score = 0.0
    if names.ARM.within(name):
        score += 2 if names.ATTRIBUTE.within(name) else 4
    elif names.MAYBE_ARM.within(name):
        score += 2.5 if names.MAYBE_ARM.are_all(name) else -1 if names.ATTRIBUTE.within(name) else 1
    elif names.ATTRIBUTE.within(name):
        score -= 2
    if is_named_id(column) and score < 2:
        score -= 3
    if names.rank(name) > 1 or names.EARLIER.within(name):
        score -= 3
    if column.kind == "text":
        said = [label for label in labels if names.CONTROL.within(label) or names.TREATMENT.within(label)]
        score += 3.5 if any("control" in words(label) for label in labels) else 1.0 * min(len(said), 2)
        score += 2 if {*map(label_key, labels)} >= {"a", "b"} else 1 if controls(labels) else 0
    sizes, even = column.levels.values(), column.present / len(labels)
    score += 1 if all(abs(size - even) < 3.5 * even**0.5 for size in sizes) and even > 50 else 0
    gaps = 1 - column.present / file.rows  # a log may name the variant only on its rows of exposures
    return score + _stickiness(file, column) - gaps * (0.5 if score >= SURE else 3)


def _stickiness(file: Profiled, column: Profile) -> float:
    """Where units have several rows, each keeps its variant."""
    ids = [one for one in file.columns.values() if may_be_id(file, one) and one is not column]
    ids = [one for one in ids if unit_score(one) or (names.CLUSTER.are_all(one.name) and one.distinct > 30)]
    if not ids:
        return 0
    several, share = file.sticks(column, unit := max(ids, key=unit_score))
    if several < 8:
        return 0
    if share >= _STICKY:
        return 0.6 if _is_beyond_chance(column, several) and not unit_score(unit) else 0
    return -2.5 if unit_score(unit) else 0


def experiments(file: Profiled) -> list[str]:
    """The column that tells many experiments apart, beside another that holds their variants."""
    arms = [name for name in file.columns if names.ARM.within(name) or names.MAYBE_ARM.are_all(name)]
    return [
        one.name
        for one in file.columns.values()
        if names.EXPERIMENT.are_all(one.name)
        and one.distinct > 1
        and not one.is_flag
        and any(other != one.name and not names.EXPERIMENT.are_all(other) for other in arms)
        and not any(names.CONTROL.are_all(label) or names.TREATMENT.are_all(label) for label in one.levels)
    ]


def is_time(column: Profile) -> bool:
    """Text that is named like one counts, so that a date which cannot be read is reported."""
    own = words(column.name)
    is_named = bool(own) and names.TIME.has(own[-1] if own[-1] not in ("ms", "utc", "micros") else own[0])
    is_named |= bool({"timestamp", "date", "time", "ts"} & {*own}) and column.moments is not None
    if column.kind == "text":
        return is_named and (
            column.distinct > MOST_ARMS or bool(re.match(r"\d", min(column.levels, default="")))
        )
    is_spelled = column.is_whole and 19_000_101 <= (column.low or 0) <= (column.high or 0) <= 21_001_231
    return column.kind in TIMES or (is_named and (column.moments is not None or is_spelled))


def times(file: Profiled, *, of_entry: bool) -> list[str]:
    scores = {}
    for column in filter(is_time, file.columns.values()):
        name = column.name
        score = 1 + (column.moments is not None) / 4 + column.distinct / file.rows / 4
        score += 2 * names.ENTRY.within(name) if of_entry else names.EVENT.within(name)
        if names.NOT_NOW.within(name) and not names.ENTRY.within(name):
            score -= 2 if of_entry else 0.9
        if of_entry and (names.rank(name) > 1 or column.present < 0.9 * file.rows):
            score = 0
        scores[name] = score
    return best_first(scores)


def labelled(file: Profiled, kind: names.Words) -> Profile | None:
    """A column of a few labels, whose name ends in such a word."""
    for column in file.columns.values():
        own = [word for word in words(column.name) if not names.FILLER.has(word)]
        if column.kind == "text" and len(column.levels) > 1 and own and kind.has(own[-1]):
            return column
    return None


def crowd(file: Profiled) -> Profile | None:
    """Where each row sums many units, as a day's does, the column that counts them."""
    counts = (one for one in file.columns.values() if one.is_whole and (one.low or 0) >= 10)
    named = [one for one in counts if names.CROWD.are_all(one.name) and words(one.name) != ["total"]]
    return min(named, key=lambda one: names.ACTIVITY.within(one.name), default=None)
