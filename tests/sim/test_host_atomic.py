"""Every writer syncs a file before it renames that file into place."""

import os
from pathlib import Path

import numpy as np
import pytest

from algorithms import write_table
from sim.system.atomic import write_atomically


def write_small_table(path):
    write_table(path, np.eye(2), np.arange(2), 2)


def write_text(path):
    with write_atomically(path) as staged_path:
        staged_path.write_text("content")


WRITERS = {"table": write_small_table, "text": write_text}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_synced_before_its_rename_and_its_directory_after(name, tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def record_fsync(descriptor):
        events.append(("fsync", os.fstat(descriptor).st_ino))
        fsync(descriptor)

    def record_replace(source, destination):
        events.append(("rename", Path(source).stat().st_ino))
        replace(source, destination)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", record_replace)
    WRITERS[name](tmp_path / "output")
    inodes = [path.stat().st_ino for path in tmp_path.iterdir()]
    assert inodes
    for inode in inodes:
        index = events.index(("rename", inode))
        assert ("fsync", inode) in events[:index]
        assert ("fsync", tmp_path.stat().st_ino) in events[index:]


def test_an_exception_leaves_the_old_content(tmp_path):
    (tmp_path / "output").write_text("old")
    with pytest.raises(KeyError), write_atomically(tmp_path / "output") as staged_path:  # noqa: PT012
        staged_path.write_text("new")
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_table_replaces_only_a_table_record(tmp_path):
    (tmp_path / "iris.json").write_text('{"notes": 1}')
    with pytest.raises(FileExistsError, match=r"iris\.json"):
        write_small_table(tmp_path / "iris")
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"notes": 1}']
    write_small_table(tmp_path / "other")
    write_small_table(tmp_path / "other")
