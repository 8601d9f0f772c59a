"""The few loops that NumPy cannot do at speed, compiled by Numba. They know nothing of experiments.

Numba is slow to import, so only large inputs come here.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
_AHEAD = 128  # rows. Memory is asked for this early, so that the waits for it overlap.
_TILE = 2_048  # rows
_PAD, _TOO_LONG = 0xFF, 0xFE  # bytes that UTF-8 never holds
SUM, MAX, MIN = range(3)
STEPS = 1_000, 10**6, 60 * 10**6, 300 * 10**6, 600 * 10**6, 900 * 10**6  # as `activity` counts them


def _compiled[Loop: Callable[..., Any]](loop: Loop, **options: Any) -> Loop:
    try:
        return cast(Loop, numba.njit(nogil=True, cache=True, **options)(loop))
    except RuntimeError:  # there is no folder that we may write to
        return cast(Loop, numba.njit(nogil=True, **options)(loop))


def _in_any_order[Loop: Callable[..., Any]](loop: Loop) -> Loop:
    return _compiled(loop, fastmath={"reassoc", "contract"})


def _prefetching(_: Any, table: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, number = context.make_array(table)(context, builder, arguments[0]), ir.IntType(32)
        first = builder.gep(array.data, [builder.mul(arguments[1], builder.extract_value(array.shape, 1))])
        address = builder.bitcast(first, ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
        builder.call(function, [address, number(0), number(3), number(1)])  # to read, and keep, data

    return numba.types.void(table, numba.types.intp), emit


_prefetch: Any = intrinsic(_prefetching)


@_compiled
def _homes(keys: Array, slots: int) -> Array:
    """The slot where each key's search begins, with some to spare for looking ahead."""
    mixed, half = np.zeros(keys.shape[1] + _AHEAD, np.uint64), np.uint64(32)
    for word in range(len(keys)):
        for row in range(keys.shape[1]):
            bits = (mixed[row] ^ np.uint64(keys[word, row])) * np.uint64(0x9E3779B97F4A7C15)
            mixed[row] = (bits ^ (bits >> half)) * np.uint64(0xD6E8FEB86659FD93)
    for row in range(len(mixed)):
        mixed[row] = ((mixed[row] >> half) * np.uint64(slots)) >> half
    return mixed.view(np.int64)


@_compiled
def add(table: Array, keys: Array, numbers: Array, count: int) -> int:
    """Write each key's number, giving a new one the next. It returns how many keys the table then holds.

    `keys` is word × row. A slot of the table holds its key's number plus 1, and then the whole key, so two
    keys never pass for one.
    """
    homes = _homes(keys, len(table))
    for row in range(len(numbers)):
        _prefetch(table, homes[row + _AHEAD])
        slot = homes[row]
        while table[slot, 0]:
            differs = 0
            for word in range(len(keys)):
                differs |= table[slot, 1 + word] ^ keys[word, row]
            if not differs:
                break
            slot = slot + 1 if slot + 1 < len(table) else 0
        if not table[slot, 0]:
            count += 1
            table[slot, 0] = count
            for word in range(len(keys)):
                table[slot, 1 + word] = keys[word, row]
        numbers[row] = table[slot, 0] - 1
    return count


@_compiled
def find(table: Array, keys: Array, absent: int) -> Array:
    """Each key's number. Every row tries one slot a round, so the processor has no branch to guess."""
    searching = keys.shape[1]
    slots, numbers, rows = (
        _homes(keys, len(table)),
        np.empty(searching, np.int64),
        np.arange(searching + _AHEAD),
    )
    while searching:
        tried, searching = searching, 0
        for place in range(tried):
            _prefetch(table, slots[np.uint64(rows[place + _AHEAD])])
            row = np.uint64(rows[place])
            slot = np.uint64(slots[row])
            number, differs = table[slot, 0], table[slot, 1] ^ keys[0, row]
            for word in range(1, len(keys)):
                differs |= table[slot, 1 + word] ^ keys[word, row]
            numbers[row] = number - 1 if number else absent
            slots[row] = slots[row] + 1 if slots[row] + 1 < len(table) else 0
            rows[searching] = row
            searching += (number != 0) & (differs != 0)
    return numbers


@_compiled
def gather(values: Array, places: Array) -> Array:
    """As `take`, which waits for memory at each place in turn."""
    rows, found = values.reshape(-1, 1), np.empty(len(places), values.dtype)
    for row in range(len(places)):
        _prefetch(rows, places[min(row + _AHEAD, len(places) - 1)])
        found[row] = values[np.uint64(places[row])]
    return found


@_compiled
def pack(offsets: Array, text: Array, words: int) -> Array:
    """Texts as word × row. Those that do not fit all get one key, which no text has."""
    packed, keys = np.empty(8 * words, np.uint8), np.empty((words, len(offsets) - 1), np.int64)
    as_words = packed.view(np.int64)
    for row in range(keys.shape[1]):
        own = text[offsets[row] : offsets[row + 1]]
        for place in range(len(packed)):
            packed[place] = _PAD if len(own) <= len(packed) else _TOO_LONG
        for place in range(len(own) if len(own) <= len(packed) else 0):
            packed[place] = own[place]
        for word in range(words):
            keys[word, row] = as_words[word]
    return keys


@_compiled
def places(units: Array, reasons: Array, parts: Array, count: int, place_of: Array) -> Array:
    """Each row's place among `count` units' parts. A row with a reason goes that far past the units."""
    found, width = np.empty(len(units), np.int64), place_of[-1] + 1
    for row in range(len(units)):
        unit = count + reasons[row] if reasons[row] else units[row]
        found[row] = unit * width + place_of[np.uint8(parts[row])]
    return found


@_compiled
def merge(cells: Array, column: int, places: Array, values: Array, function: int) -> None:
    """Merge each value into its place in one column. One value may stand for all. NaN sets no extreme."""
    last, step, own = len(places) - 1, np.uint64(len(values) > 1), np.uint64(column)
    sign = 1.0 if function == MAX else -1.0
    for row in range(len(places)):
        _prefetch(cells, places[np.uint64(min(row + _AHEAD, last))])
        place, value = np.uint64(places[row]), values[np.uint64(row) * step]
        held = cells[place, own]
        if function == SUM:
            cells[place, own] = held + value
        else:
            cells[place, own] = held if (sign * value <= sign * held) | (value != value) else value


def _reading(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.DoubleType().as_pointer()))

    return numba.types.float64(numba.types.intp), emit


_read: Any = intrinsic(_reading)


def products(columns: list[Array], groups: Array, count: int, pairs: Array, sums: int) -> Array:
    """In each of `count` groups, the sum of each pair of columns' product or, past `sums`, its largest.

    The columns hold floats, and are read where they lie. Numba has no cheap way to take a list of them.
    """
    assert all(one.dtype == float and one.shape == groups.shape for one in columns)
    where = np.array([(one.__array_interface__["data"][0], one.strides[0]) for one in columns], np.int64)
    return _products(where, groups, count, pairs, sums)


@_compiled
def _products(where: Array, groups: Array, count: int, pairs: Array, sums: int) -> Array:
    """A tile of rows at a time is sorted by group, so that each sum runs over neighbours in the cache."""
    length = min(max(_TILE, 32 * count), len(groups))
    found, tile = np.zeros((count, len(pairs))), np.empty((len(where), length + 8))
    found[:, sums:] = -np.inf
    places, ends = np.empty(length, np.uint32), np.empty(count + 1, np.uint32)
    for first in range(0, len(groups), length):
        own = groups[first : first + length]
        ends[:] = 0
        for group in own:
            ends[group + 1] += 1
        for group in range(count):
            ends[group + 1] += ends[group]
        for row in range(len(own)):
            places[row] = ends[own[row]]
            ends[own[row]] += 1
        for column in range(len(where)):
            into, step = tile[column], where[column, 1]
            address = where[column, 0] + first * step
            for row in range(len(own)):
                into[places[row]] = _read(address + row * step)
        for group in range(count):
            start = int(ends[group - 1]) if group else 0
            for pair in range(len(pairs) if ends[group] > start else 0):
                left, right = pairs[pair, 0], pairs[pair, 1]
                if pair < sums:
                    found[group, pair] += _dot(tile, left, right, start, ends[group])
                else:
                    found[group, pair] = max(
                        found[group, pair], _largest(tile, left, right, start, ends[group])
                    )
    return found


@_in_any_order
def _dot(tile: Array, left: int, right: int, start: int, end: int) -> float:
    total = 0.0
    for row in range(np.uint64(start), np.uint64(end)):
        total += tile[np.uint64(left), row] * tile[np.uint64(right), row]
    return total


@_compiled
def _largest(tile: Array, left: int, right: int, start: int, end: int) -> float:
    """Whole numbers compare faster, and floats' bits are in order once the negative ones are turned."""
    most = np.int64(-(2**63))
    for row in range(np.uint64(start), np.uint64(end)):
        bits = np.float64(tile[np.uint64(left), row] * tile[np.uint64(right), row]).view(np.int64)
        most = max(most, bits ^ ((bits >> 63) & (2**63 - 1)))
    return float(np.int64(most ^ ((most >> 63) & (2**63 - 1))).view(np.float64))


@_compiled
def count_steps(moments: Array, first: int, last: int) -> Array:
    """For each slot from `first` to `last`, its moments by the longest of the STEPS that they are on.

    Column 0 is for none. Ten minutes do not divide fifteen, so the last is for moments on both.
    """
    counts = np.zeros((last - first + 1, len(STEPS) + 2), np.int64)
    cells, found = counts.reshape(-1), np.empty(len(moments), np.uint32)
    for row in range(len(moments)):  # in floats, which are exact here, the processor does several at once
        since = float(moments[row] - first * STEPS[-1])
        slot = np.floor(since / STEPS[-1])
        within, step = since - slot * STEPS[-1], 0.0
        for length in (STEPS[0], STEPS[1], STEPS[2], STEPS[3]):
            step += np.rint(within * (1 / length)) * length == within
        odd = (slot + first) - 2 * np.floor((slot + first) / 2)
        past_ten = within + odd * STEPS[3]  # every other slot begins five minutes past a multiple of ten
        step += (past_ten == 0) + (past_ten == STEPS[4]) + 2 * (within == 0)
        found[row] = np.uint32(slot * (len(STEPS) + 2) + step)
    for cell in found:
        cells[cell] += 1
    return counts
