"""A run's child process, as its parent handles it: start-up, messaging, and termination on every exit path.

Messages travel on a dedicated socket, whose descriptor the child finds in the environment. The child sends a JSON
list on one line, and waits for an empty line before it goes on.
"""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

CHANNEL_VARIABLE = "UNDERWOOD_CONFINE_FD"
_LAUNCHER_PATH = Path(__file__).with_name("confine_launch.py")
_POLL_INTERVAL_S = 0.002
_STDERR_TAIL_BYTES = 8192


class ChildProcess:
    """The launcher, and then the command that it becomes. `scope` is the systemd-run command to start it with."""

    def __init__(self, scope: Sequence[str], signals: Sequence[int]) -> None:
        self._signals = signals
        self._unread = self._stderr_tail = b""
        self._channel, child_socket = socket.socketpair()
        with child_socket:
            descriptor = child_socket.fileno()
            launcher = [sys.executable, "-I", "-S", str(_LAUNCHER_PATH), str(os.getpid()), str(descriptor)]
            self._process = subprocess.Popen(
                [*scope, *launcher, "hold"] if scope else launcher,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,  # a file would count as the run's writes
                pass_fds=[descriptor],
                env={**os.environ, CHANNEL_VARIABLE: str(descriptor)},
                start_new_session=True,
            )
        assert self._process.stdin is not None
        assert self._process.stderr is not None
        self.pid = self._process.pid
        self._stdin, self._stderr = self._process.stdin, self._process.stderr
        self._streams = selectors.DefaultSelector()
        self._streams.register(self._channel, selectors.EVENT_READ)
        self._streams.register(self._stderr, selectors.EVENT_READ)

    def exec_command(self, command: Sequence[str]) -> None:
        """Make the launcher exec `command`."""
        with suppress(BrokenPipeError):
            self._stdin.write(json.dumps([os.fspath(argument) for argument in command]).encode() + b"\n")

    def send_acknowledgement(self) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(b"\n")

    def iter_messages(self) -> Iterator[list[Any]]:
        """Yield each message, or an empty list after each poll, until the child exits or a signal arrives."""
        while not self._signals and self._process.poll() is None:
            if self._streams.get_map():
                self._read_streams(_POLL_INTERVAL_S)
            else:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_POLL_INTERVAL_S)
            if b"\n" in self._unread:
                line, self._unread = self._unread.split(b"\n", 1)
                yield json.loads(line)
            else:
                yield []
        self._read_streams(0)

    def describe_failure(self) -> str:
        """Return one line on why the child failed, or an empty string if it succeeded."""
        if self._signals:
            return f"interrupted by {signal.Signals(self._signals[0]).name}"
        exit_code = self._process.returncode
        last_line = "".join(self._stderr_tail.decode(errors="replace").strip().splitlines()[-1:]).strip()
        if exit_code < 0:
            return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})" + (
                f": {last_line}" if last_line else ""
            )
        return (last_line or f"exit status {exit_code}") if exit_code else ""

    def close(self) -> None:
        """Kill the child's process group, and release its scope."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        for stream in (self._streams, self._channel, self._stdin, self._stderr):
            stream.close()

    def _read_streams(self, timeout_s: float) -> None:
        for stream, _ in self._streams.select(timeout_s):
            try:
                data = os.read(stream.fd, 2**20)  # all that a pipe can hold
            except ConnectionResetError:
                data = b""
            if not data:
                self._streams.unregister(stream.fileobj)
            elif stream.fileobj is self._channel:
                self._unread += data
            else:
                self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP in a list, and deliver the first once the block has cleaned up.

    Python lets only the main thread do this. In other threads the list stays empty.
    """
    caught: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                previous_handlers[signal_number] = signal.signal(
                    signal_number, lambda received, _: caught.append(received)
                )
    try:
        yield caught
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if caught:
            signal.raise_signal(caught[0])
