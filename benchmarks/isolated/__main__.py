"""Serve pickled calls from the standard input until it closes. benchmarks/peer_process.py is the client."""

import os
import pickle
import sys
import time
from pkgutil import resolve_name

replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # A library's own output must not mix with the replies.
while sys.stdin.buffer.peek(1):
    name, arguments = pickle.load(sys.stdin.buffer)
    function = resolve_name(f"{__package__}.{name}")
    started_s = time.perf_counter()
    result = function(*arguments)
    pickle.dump((result, time.perf_counter() - started_s), replies)
    replies.flush()
