"""A page cache with a policy and nothing else: no clock, no prefetch, no dirty pages.

The policy gets the same calls as in the full simulator, with each reference as an explicit read of one page. Its
functions are linked into the loop, which is compiled once for each policy.

Walking a list to find victims would wait on memory at every step. Pages mostly leave in the order in which they came,
so each has a `hint` to a page inserted slightly later, whose record its eviction prefetches.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import inline, kernel
from sim.compiler.instructions import PREFETCH_DISTANCE, prefetch_cache_line
from sim.errors import PluginError
from sim.jit import Record
from sim.machine.cache import MAX_RECLAIM_RETRIES
from sim.machine.lists import Pages
from sim.machine.state import (
    ABSENT,
    CACHED,
    LIST_COUNT,
    PAGE,
    POLICY,
    create_list_heads,
    create_record,
    declare_fields,
    ensure_capacity,
)
from sim.plugins import compile_policy, find_plugin
from sim.replay.page_index import ReferenceBatch

_LOOP_STATE = np.dtype(declare_fields("i8", "resident last_read"))
_FULL_PAGE_DTYPE = np.dtype([*((name, PAGE[name]) for name in PAGE.names or ()), ("hint", "u4")], align=True)
_NARROW_FIELD_TYPES = {"newer": "u4", "older": "u4", "ready_ns": "u1"}
"""Unsigned links spare each step along a list numba's test for a negative index. With no clock, times are zero."""
_INVALID_VICTIM = -1
_HINT_DISTANCE = 64
"""Larger than any policy's eviction batch."""


class CacheOnlySimulation:
    """Counts the misses of `policy` in a cache of `capacity` pages."""

    def __init__(self, policy: str, capacity: int) -> None:
        self.miss_count = self.missed_record_count = 0
        self._name = policy
        if policy.endswith(".py"):
            compile_policy(policy)  # Raises a PluginError that explains why a file cannot be compiled.
        self._replay_kernel, page_dtype = _build_replay_kernel(
            find_plugin("sim.policies", policy), policy.endswith(".py")
        )
        self._pages = create_list_heads(page_dtype)
        self._policy, self._loop_state = create_record(POLICY, capacity=capacity), create_record(_LOOP_STATE)

    def replay_batch(self, batch: ReferenceBatch, stop: int, next_uses: NDArray[np.int32]) -> None:
        """Reference `batch`'s pages, whose ids are below `stop`. `next_uses` is empty unless the policy needs it."""
        self._pages = ensure_capacity(self._pages, stop)
        missed = np.empty(len(batch.page_ids), np.uint32)
        miss_count = self._replay_kernel(self._policy, self._pages, self._loop_state, batch.page_ids, next_uses, missed)
        if miss_count == _INVALID_VICTIM:
            raise PluginError(f"the policy {self._name} chose a victim that is not in the cache")
        self.miss_count += miss_count
        self.missed_record_count += (
            _count_missed_records(batch.record_indices, missed[:miss_count])
            if len(batch.record_indices)
            else miss_count
        )


@kernel
def _count_missed_records(record_indices: NDArray[np.uint32], references: NDArray[np.uint32]) -> int:
    count = min(1, len(references))
    for index in range(1, len(references)):
        count += record_indices[references[index]] != record_indices[references[index - 1]]
    return count


def _ignore_event(policy: Record, pages: Pages, page: int) -> None:
    pass


@cache
def _build_replay_kernel(module: ModuleType, is_user_file: bool) -> tuple[Callable[..., int], np.dtype[Any]]:
    """Return the replay kernel for the policy in `module`, and the dtype of its page records."""
    definitions = vars(find_plugin("sim.policies", "fifo")) | vars(module)
    functions = [
        _inline_once(definitions.get(name) or _ignore_event) for name in ("insert", "hit", "read", "victim", "remove")
    ]
    insert, hit, read, victim, remove = functions
    needs_next_uses, has_read_hook = bool(definitions.get("NEEDS_FUTURE")), read is not _ignore_event

    def replay_references(
        policy: Record,
        pages: Pages,
        loop_state: Record,
        page_ids: NDArray[Any],
        next_uses: NDArray[Any],
        missed: NDArray[Any],
    ) -> int:
        """Return how many references missed, and list them in `missed`."""
        miss_count, resident, last_read, capacity = (
            0,
            loop_state["resident"],
            loop_state["last_read"],
            policy["capacity"],
        )
        for index in range(len(page_ids)):
            if index + PREFETCH_DISTANCE < len(page_ids):
                prefetch_cache_line(pages, page_ids[index + PREFETCH_DISTANCE])
            page = int(np.int64(page_ids[index]))
            if needs_next_uses:
                policy["next_use"] = next_uses[index]
            if pages[page]["access"] != ABSENT:
                hit(policy, pages, page)
            else:
                missed[np.uint64(miss_count)] = index
                if miss_count >= _HINT_DISTANCE:
                    pages[page_ids[missed[np.uint64(miss_count - _HINT_DISTANCE)]]]["hint"] = page
                miss_count, retry_count = miss_count + 1, 0
                while resident >= capacity or policy["owed"]:
                    policy["wanted"] = 1
                    victim_page = int(np.int64(victim(policy, pages)))
                    if victim_page == -1 and retry_count < MAX_RECLAIM_RETRIES:
                        retry_count += 1
                        continue
                    if not LIST_COUNT <= victim_page < len(pages) or pages[victim_page]["access"] == ABSENT:
                        return _INVALID_VICTIM
                    prefetch_cache_line(pages, pages[victim_page]["hint"])
                    remove(policy, pages, victim_page)
                    pages[victim_page]["access"] = ABSENT
                    resident, retry_count = resident - 1, 0
                pages[page]["access"] = CACHED
                resident += 1
                insert(policy, pages, page)
            if has_read_hook and page != last_read:
                read(policy, pages, page)
                last_read = page
        loop_state["resident"], loop_state["last_read"] = resident, last_read
        return miss_count

    # numba caches compiled code under this name, and a user's module is named after its content.
    replay_references.__qualname__ = f"replay_{module.__name__.replace('.', '_')}"
    return kernel(replay_references), _FULL_PAGE_DTYPE if is_user_file else _build_narrow_page_dtype(
        _collect_string_constants(functions)
    )


_inline_once = cache(inline)


def _collect_string_constants(functions: list[Any]) -> set[str]:
    """Return the string constants of `functions`, and of all that they call by a global name."""
    constants: set[str] = set()
    reached = list(functions)
    for function in reached:
        constants |= {value for value in function.__code__.co_consts if isinstance(value, str)}
        called = (function.__globals__.get(name) for name in function.__code__.co_names)
        reached.extend([value for value in called if isinstance(value, FunctionType) and value not in reached])
    return constants


def _build_narrow_page_dtype(used_names: set[str]) -> np.dtype[Any]:
    """Return a page dtype with only the fields in use. The loop is memory-bound, so smaller records are faster."""
    names = [name for name in _FULL_PAGE_DTYPE.names or () if name in used_names | {"access", "newer", "older", "hint"}]
    fields = [(name, np.dtype(_NARROW_FIELD_TYPES.get(name, _FULL_PAGE_DTYPE[name]))) for name in names]
    return np.dtype(sorted(fields, key=lambda field: -field[1].alignment), align=True)
