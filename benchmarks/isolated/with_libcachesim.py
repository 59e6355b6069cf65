"""Replaying an oracleGeneral trace in libCacheSim. As a script: with_libcachesim.py TRACE PAGE_COUNT"""

import sys
import time

import libcachesim

PAGE_BYTES = 4096
POLICIES = {"lru": libcachesim.LRU, "fifo": libcachesim.FIFO, "clock": libcachesim.Clock, "belady": libcachesim.Belady}


def replay_trace(path: str, policy: str, page_count: int, spare_bits: int | None = 1) -> tuple[float, float]:
    """Return the CPU time and the miss ratio. `spare_bits=None` keeps the default size of the hash table."""
    reader = libcachesim.TraceReader(path, libcachesim.TraceType.ORACLE_GENERAL_TRACE)
    table = {} if spare_bits is None else {"hashpower": page_count.bit_length() + spare_bits}
    cache = POLICIES[policy](PAGE_BYTES * page_count, **table)
    started_s = time.process_time()
    miss_ratio, _ = cache.process_trace(reader)
    return time.process_time() - started_s, miss_ratio


if __name__ == "__main__":
    print(replay_trace(sys.argv[1], "lru", int(sys.argv[2])))
