"""The script that a run's process starts as: `confine_launch.py PARENT_PID CHANNEL_FD [hold]`.

It ties its life to the parent's, reports on the channel, and becomes the command that arrives as a line of JSON on
stdin. The command is not an argument because systemd-run may expand `$NAME` in arguments. It runs by path, with the
standard library only, so that it starts in milliseconds.
"""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_THP_DISABLE = 1, 41


def _set_process_option(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}, {value}) failed")


def _keep_scope_alive(channel_fd: int) -> None:
    """Leave a process behind until stdin closes: systemd removes an empty scope, and its counters with it."""
    intermediate_pid = os.fork()
    if intermediate_pid == 0:
        os.setsid()
        if os.fork() == 0:
            for descriptor in (channel_fd, 1, 2):
                os.close(descriptor)
            os.read(0, 1)
        os._exit(0)
    os.waitpid(intermediate_pid, 0)


def _launch_command(parent_pid: int, channel_fd: int, keep_alive: bool) -> None:
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it died before the signal was armed
        return
    # A transparent huge page is charged in full to the cgroup that the process is in when the kernel makes it. numpy
    # marks the heap with MADV_HUGEPAGE, so a fault there, or khugepaged collapsing the idle interpreter's pages, would
    # take 2 MiB of the run's limit that cannot be reclaimed. The option is inherited across exec.
    _set_process_option(_PR_SET_THP_DISABLE, 1)
    os.write(channel_fd, b'["started"]\n')
    command = json.loads(sys.stdin.readline())
    if keep_alive:
        _keep_scope_alive(channel_fd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise OSError(error.errno, error.strerror, command[0]) from None


if __name__ == "__main__":
    _launch_command(int(sys.argv[1]), int(sys.argv[2]), keep_alive=sys.argv[3:] == ["hold"])
