"""Read amplification: how much of the data read from the device was used.

While a loaded page is cached, a bitmap notes which of its 4-byte words are used. When it leaves, its bytes go to
three counters, under the phase, level and array that loaded it:

    used_bytes        the words that were used
    over_read_bytes   the other words of the records (rows) of which something was used
    untouched_bytes   the records that were not used at all

Apart from those, `repeated_bytes` counts the loads of a page that the same step had loaded before.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import inline, kernel
from sim.jit import Record
from sim.machine.events import DELETED, DROPPED, LOADED, USED
from sim.machine.state import Machine, declare_fields, ensure_capacity

AMPLIFICATION_COUNTERS = np.dtype(
    declare_fields("i8", "used_bytes over_read_bytes untouched_bytes repeated_bytes"), align=True
)
_LOAD_RECORD = np.dtype(declare_fields("i8", "cached row step"), align=True)
"""`step` is one more than the step of the page's last load."""


class ReadAmplification:
    """An observer. `compute_counters()` has a row for each row of the machine's counters."""

    kinds = USED | LOADED | DROPPED | DELETED

    def __init__(self) -> None:
        self._loads = np.zeros(0, _LOAD_RECORD)
        self._bits = np.zeros(0, np.uint8)
        self._table = np.zeros(0, AMPLIFICATION_COUNTERS)

    def observe(self, events: NDArray[Any], machine: Machine) -> None:
        self._machine = machine
        self._loads = ensure_capacity(self._loads, len(machine.pages))
        self._bits = ensure_capacity(self._bits, len(machine.pages) << (int(machine.cache["page_shift"]) - 5))
        self._table = ensure_capacity(self._table, len(machine.counters))
        _process_events(machine, events, self._loads, self._bits, self._table)

    def compute_counters(self) -> NDArray[Any]:
        """Return the counters so far, as if the pages that are still cached were evicted now."""
        table, cached = self._table.copy(), np.flatnonzero(self._loads["cached"])
        events = np.zeros((len(cached), 4), np.int64)
        events[:, 0], events[:, 1] = DROPPED, cached
        _process_events(self._machine, events, self._loads.copy(), self._bits, table)
        return table


@inline
def _classify_page_bytes(machine: Machine, page: int, bits: NDArray[np.uint8], counts: Record) -> None:
    page_words = 1 << (machine.cache["page_shift"] - 2)
    file = machine.files[machine.pages[page]["file"]]
    record_words, first, stop = file["record_words"], page * page_words, (page + 1) * page_words
    used_words = touched_words = 0
    last_record = -1
    for byte in range(first >> 3, stop >> 3):
        for bit in range(8 if bits[byte] else 0):
            if bits[byte] >> bit & 1:
                used_words += 1
                record = 8 * byte + bit - (8 * byte + bit - file["first"] * page_words) % record_words
                if record != last_record:
                    touched_words += min(stop, record + record_words) - max(first, record)
                last_record = record
    counts["used_bytes"] += 4 * used_words
    counts["over_read_bytes"] += 4 * (touched_words - used_words)
    counts["untouched_bytes"] += 4 * (page_words - touched_words)


@kernel
def _process_events(
    machine: Machine, events: NDArray[Any], loads: NDArray[Any], bits: NDArray[np.uint8], table: NDArray[Any]
) -> None:
    shift = machine.cache["page_shift"]
    for index in range(len(events)):
        kind, first, second = events[index, 0], events[index, 1], events[index, 2]
        if kind == USED:
            for word in range(first >> 2, (first + second + 3) >> 2):
                bits[word >> 3] |= 1 << (word & 7)
        elif kind == LOADED:
            load, step = loads[first], events[index, 3] + 1
            table[second]["repeated_bytes"] += int(load["step"] == step) << shift
            load["cached"], load["row"], load["step"] = 1, second, step
            for byte in range(first << (shift - 5), (first + 1) << (shift - 5)):
                bits[byte] = 0
        elif kind == DROPPED and loads[first]["cached"]:
            loads[first]["cached"] = 0
            _classify_page_bytes(machine, first, bits, table[loads[first]["row"]])
        elif kind == DELETED:
            for page in range(first, second):
                loads[page]["step"] = 0
