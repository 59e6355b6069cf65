"""Scratch directories, and the cache of compiled kernels."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from sim import HostError, HostStorage
from sim.compiler.kernel_cache import prune_unused_versions, update_last_use_time
from sim.system.mounts import Mount
from sim.system.scratch import (
    find_disk_directory,
    is_in_memory,
    open_scratch_directory,
    remove_stale_scratch,
    require_disk_space,
)

KILLED = """
import os, pathlib, sys
from sim.system.scratch import open_scratch_directory
with open_scratch_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "half").touch()
    os.kill(os.getpid(), 9)
"""


def test_any_process_removes_stale_scratch_and_preserves_live_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDERWOOD_CACHE", str(tmp_path / "cache"))
    with open_scratch_directory(tmp_path / "busy") as busy:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"])
        assert len(list(tmp_path.glob("killed/*/files/half"))) == 1
        with open_scratch_directory(tmp_path / "elsewhere"):
            assert (list(tmp_path.glob("killed/*")), busy.exists()) == ([], True)
    assert list(tmp_path.rglob(".underwood*")) == []


def test_stale_scratch_on_an_unmounted_disk_is_removed_after_remounting(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDERWOOD_CACHE", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "disk"])
    for old, new in ("disk", "away"), ("away", "disk"):
        assert len(list((tmp_path / old).iterdir())) == 1
        (tmp_path / old).rename(tmp_path / new)
        remove_stale_scratch()
    assert list(tmp_path.rglob(".underwood*")) == []


@pytest.mark.parametrize("other_host_name", ["other", platform.node()], ids=["other-name", "same-name"])
def test_a_second_host_on_nfs_spares_a_live_scratch_directory(other_host_name, tmp_path, monkeypatch):
    """The second host has its own boot id, and does not see the first one's locks."""
    monkeypatch.setenv("UNDERWOOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("sim.system.scratch._find_mount", lambda _: Mount(Path(), Path(), "nfs4", "", (), False))
    (tmp_path / "proc/sys/kernel/random").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/random/boot_id").write_text("second")
    with open_scratch_directory(tmp_path / "nfs") as live_directory:
        (live_directory / "table").touch()
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
        monkeypatch.setattr("platform.node", lambda: other_host_name)
        monkeypatch.setattr("sim.system.scratch.PROC", tmp_path / "proc")
        for is_idle_for_a_year in (False, True):
            for path in (live_directory.parent, live_directory, *[live_directory / "table"] * is_idle_for_a_year):
                os.utime(path, (0, time.time() - 365 * 86400))
            with open_scratch_directory(tmp_path / "nfs"):
                assert (live_directory / "table").exists() != is_idle_for_a_year


def test_scratch_in_an_unwritable_cache_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNDERWOOD_CACHE", str(tmp_path / "file"))
    with pytest.raises(HostError, match="set UNDERWOOD_CACHE to a writable"), open_scratch_directory(tmp_path / "file"):
        pass


def test_scratch_is_never_in_memory(monkeypatch):
    memory, disk = Path("/dev/shm/absent"), Path(__file__).parent
    if not is_in_memory(memory) or is_in_memory(disk):
        pytest.skip("needs /dev/shm on tmpfs, and the tests on a disk")
    monkeypatch.setenv("UNDERWOOD_CACHE", str(disk / "cache"))
    assert [find_disk_directory(disk), find_disk_directory(memory), find_disk_directory()] == [
        disk,
        disk / "cache",
        disk / "cache",
    ]
    monkeypatch.setenv("UNDERWOOD_CACHE", str(memory))
    with pytest.raises(HostError, match="set UNDERWOOD_CACHE to a directory on a disk"):
        find_disk_directory(memory)


def test_insufficient_space_is_reported_with_the_parent_directory(tmp_path):
    with open_scratch_directory(tmp_path) as directory, pytest.raises(HostError) as caught:
        require_disk_space(directory, 900 * 2**40, "sorting")
    assert str(caught.value).startswith(f"sorting needs 900 TiB of disk space in {tmp_path}, which has")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reserves space")
@pytest.mark.parametrize("reserve", [True, False])
def test_a_new_file_reserves_its_disk_space_only_with_reserve(tmp_path, reserve):
    with HostStorage(tmp_path, 2**20, reserve=reserve).create("zeros", np.uint8, 2**22):
        assert (next(tmp_path.iterdir()).stat().st_blocks * 512 >= 2**22) == reserve


def test_only_kernels_that_went_unused_for_a_month_are_pruned(tmp_path):
    ages_d = {"a" * 12: 31, "b" * 24: 29, "c" * 24: 400, "notes": 400}
    for name, age_d in ages_d.items():
        (tmp_path / name / "module").mkdir(parents=True)
        os.utime(tmp_path / name, (0, time.time() - age_d * 86400))
    update_last_use_time(tmp_path / ("c" * 24))
    prune_unused_versions(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b" * 24, "c" * 24, "notes"]
