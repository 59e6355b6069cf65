"""Child processes and their protocol: the parent sends pickled requests, and the child sends pickled responses.

Messages go through the child's stdin and stdout (`ChildProcess` and `ParentConnection`). A child that another launcher
starts, as in a measured run, exchanges one request and one response through files instead.

Children are plain subprocesses: `multiprocessing` would import the caller's script again, and a Dask worker may not
use it.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

lazy from harness.output.progress import print_compiling_message

_COMPILING_NOTIFICATION = "compiling"
_REQUEST_FILE, _RESPONSE_FILE = "request", "response"


class ChildExitError(Exception):
    """The child exited before it responded. The message is its signal or exit status."""

    def __init__(self, exit_code: int) -> None:
        is_signal = exit_code < 0
        super().__init__(
            f"signal {-exit_code} ({signal.strsignal(-exit_code)})" if is_signal else f"exit status {exit_code}"
        )
        self.exit_code = exit_code


class ChildProcess:
    """The parent's handle on a child that runs `module`. Leaving its `with` block kills the child."""

    def __init__(self, module: str) -> None:
        # The terminal sends SIGINT to the process group. The child inherits it blocked, so only the parent handles it.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = subprocess.Popen(_build_command(module), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._responses = self._process.stdin, self._process.stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._responses.close()
        with suppress(BrokenPipeError):
            self._requests.close()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send_request(self, request: object, *, is_last: bool = False) -> None:
        """Send `request`, and close the child's stdin if `is_last`. `receive_response` reports a dead child."""
        with suppress(BrokenPipeError):
            pickle.dump(request, self._requests)
            self._requests.flush()
            if is_last:
                self._requests.close()

    def receive_response(self) -> Any:
        """Wait for the next response and return it. Raise ChildExitError if the child exits first."""
        try:
            while (response := pickle.load(self._responses)) == _COMPILING_NOTIFICATION:
                print_compiling_message()
        except EOFError, pickle.UnpicklingError:
            raise ChildExitError(self._process.wait()) from None
        return response

    def kill(self) -> None:
        """Kill and reap the child. Another thread may be in `receive_response`."""
        self._process.kill()
        self._process.wait()


class ParentConnection:
    """The child's end of the pipes. Once it exists, `print` goes to stderr, and the child exits with its parent."""

    def __init__(self) -> None:
        self._requests, self._responses = os.fdopen(0, "rb", closefd=False), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        threading.Thread(target=self._exit_with_parent, args=[os.getppid()], daemon=True).start()

    def wait_for_request(self) -> bool:
        """Block until a request arrives. Return False if the parent closed the pipe."""
        return bool(self._requests.peek(1))

    def receive_request(self) -> Any:
        """Return the next request."""
        return pickle.load(self._requests)

    def send_response(self, response: object) -> None:
        """Send `response` in a single write, so that any thread may call this."""
        self._responses.write(pickle.dumps(response))
        self._responses.flush()

    def report_compilation(self) -> None:
        """Have the parent tell the user that kernels are compiling."""
        self.send_response(_COMPILING_NOTIFICATION)

    def _exit_with_parent(self, parent_pid: int) -> None:
        """POLLERR on the response pipe also detects a parent that died before `parent_pid` was read."""
        poller = select.poll()
        poller.register(os.dup(self._responses.fileno()), select.POLLERR)
        while os.getppid() == parent_pid and not poller.poll(500):
            pass
        os._exit(1)


def write_request_file(module: str, directory: Path, request: object) -> list[str]:
    """Store `request` in `directory`, and return the command that runs `module`, which calls `serve_request_file`."""
    (directory / _REQUEST_FILE).write_bytes(pickle.dumps(request))
    return [*_build_command(module), str(directory)]


def serve_request_file(handle_request: Callable[[Any], object]) -> None:
    """In the child, store the response to the request file. No I/O or thread overlaps `handle_request`."""
    directory = Path(sys.argv[1])
    response = handle_request(pickle.loads((directory / _REQUEST_FILE).read_bytes()))
    (directory / _RESPONSE_FILE).write_bytes(pickle.dumps(response))


def read_response_file(directory: Path) -> Any:
    """Return the response that `serve_request_file` stored in `directory`."""
    return pickle.loads((directory / _RESPONSE_FILE).read_bytes())


def get_core_count() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _build_command(module: str) -> list[str]:
    """`-P` keeps a user's directory named sim or harness from shadowing the package."""
    return [sys.executable, "-P", "-m", module]
