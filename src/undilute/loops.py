"""The few loops that NumPy cannot do at speed, compiled by Numba. They know nothing of experiments.

Numba is slow to import, so only large inputs come here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
Loop = TypeVar("Loop", bound=Callable[..., Any])
_AHEAD = 32  # rows. Memory is asked for this early, so that the waits for it overlap.
_PAD, _TOO_LONG = 0xFF, 0xFE  # bytes that UTF-8 never holds
STEPS = 1_000, 10**6, 60 * 10**6, 300 * 10**6, 600 * 10**6, 900 * 10**6  # as `activity` counts them


def _compiled(loop: Loop) -> Loop:
    try:
        return cast(Loop, numba.njit(nogil=True, cache=True)(loop))
    except RuntimeError:  # there is no folder that we may write to
        return cast(Loop, numba.njit(nogil=True)(loop))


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
def search(table: Array, keys: Array, numbers: Array, count: int, adding: bool) -> int:
    """Write each key's number. A new key gets the next number if `adding`, and otherwise `count`.

    `keys` is word × row. A slot of the table holds its key's number plus 1, and then the whole key, so two
    keys never pass for one. It returns how many keys the table holds.
    """
    homes, words = _homes(keys, len(table)), len(keys)
    for row in range(len(numbers)):
        _prefetch(table, homes[row + _AHEAD])
        slot = homes[row]
        while table[slot, 0]:
            differs = table[slot, 1] ^ keys[0, row]
            for word in range(1, words):
                differs |= table[slot, 1 + word] ^ keys[word, row]
            if not differs:
                break
            slot = slot + 1 if slot + 1 < len(table) else 0
        if adding and not table[slot, 0]:
            count += 1
            table[slot, 0] = count
            for word in range(words):
                table[slot, 1 + word] = keys[word, row]
        numbers[row] = table[slot, 0] - 1 if table[slot, 0] else count
    return count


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
def merge(cells: Array, places: Array, values: Array, sums: int, highs: int) -> None:
    """Merge column c of row r, `values[c, r]`, into `cells[places[r], c]`.

    The first columns are `sums`, then come `highs`, and the rest keep their lowest. NaN sets no extreme.
    """
    for row in range(len(places)):
        _prefetch(cells, places[min(row + _AHEAD, len(places) - 1)])
        place = places[row]
        for column in range(sums):
            cells[place, column] += values[column, row]
        for column in range(sums, sums + highs):
            cells[place, column] = np.fmax(cells[place, column], values[column, row])
        for column in range(sums + highs, len(values)):
            cells[place, column] = np.fmin(cells[place, column], values[column, row])


@_compiled
def count_steps(moments: Array, slots: Array, counts: Array) -> None:
    """Add 1 to each moment's slot, and 1 beside that for each of the STEPS that it falls on."""
    for row in range(len(moments)):
        moment, slot = moments[row], slots[row]
        counts[slot, 0] += 1
        counts[slot, 1] += moment % STEPS[0] == 0
        counts[slot, 2] += moment % STEPS[1] == 0
        if moment % STEPS[2] == 0:
            counts[slot, 3] += 1
            counts[slot, 4] += moment % STEPS[3] == 0
            counts[slot, 5] += moment % STEPS[4] == 0
            counts[slot, 6] += moment % STEPS[5] == 0
