"""The protocol between a parent and its child processes."""

import os
import signal
import subprocess

import pytest

from harness.processes import ChildExitError, ChildProcess, read_response_file, write_request_file

PIPE_CHILD_SOURCE = """
import os
from harness.processes import ParentConnection

parent = ParentConnection()
while parent.wait_for_request():
    request = parent.receive_request()
    print("printed text is not a response", flush=True)
    parent.report_compilation()
    if request == "crash":
        os.kill(os.getpid(), 9)
    parent.send_response(2 * request)
"""
FILE_CHILD_SOURCE = "from harness.processes import serve_request_file\nserve_request_file(sorted)"


@pytest.fixture(autouse=True)
def _install_child_modules(tmp_path, monkeypatch):
    (tmp_path / "pipe_child.py").write_text(PIPE_CHILD_SOURCE)
    (tmp_path / "file_child.py").write_text(FILE_CHILD_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_child_responds_to_each_request_and_exits_after_the_last():
    with ChildProcess("pipe_child") as child:
        child.send_request(21)
        assert child.receive_response() == 42
        child.send_request(b"x" * 2**20, is_last=True)
        assert child.receive_response() == b"x" * 2**21
        with pytest.raises(ChildExitError, match="exit status 0"):
            child.receive_response()


def test_a_crashed_child_is_reported_with_its_signal_on_every_later_request():
    with ChildProcess("pipe_child") as child:
        for request in ("crash", 1):
            child.send_request(request)
            with pytest.raises(ChildExitError, match="signal 9") as raised:
                child.receive_response()
            assert (raised.value.exit_code, child.is_alive) == (-signal.SIGKILL, False)


def test_a_child_of_another_launcher_exchanges_messages_through_files(tmp_path):
    subprocess.run(write_request_file("file_child", tmp_path, {3, 1, 2}), check=True)
    assert read_response_file(tmp_path) == [1, 2, 3]
