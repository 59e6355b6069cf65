"""Hosts and disks that only root can set up. guest.py runs these; `make test` does not collect them."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from sim.errors import HostError
from sim.host.confine import run_confined
from sim.host.disk import describe_disk, make_cold
from tests.guest.support import requires_guest, try_confined_run
from tests.sim.test_host_confine import MEMORY_LIMIT_BYTES, MIB, build_confined_command

pytestmark = requires_guest
SPARE = Path("/dev/disk/by-id/virtio-swap").resolve()


@pytest.fixture
def apply_change(tmp_path):
    """Return a function that runs a shell command now, and another after the test."""

    def run_shell(command):
        subprocess.run(command, shell=True, check=True, cwd=tmp_path)

    def apply_with_undo(command, undo="true"):
        run_shell(command)
        exit_stack.callback(run_shell, undo)

    with ExitStack() as exit_stack:
        yield apply_with_undo


def build_shell_prefix(command):
    return ["sh", "-c", f'{command} && exec "$@"', "sh"]


def test_heap_over_the_limit_does_not_escape_to_swap(apply_change):
    apply_change(f"mkswap -qf {SPARE} && swapon {SPARE}", undo=f"swapoff {SPARE}")
    assert (
        run_confined(build_confined_command(f"heap = b'x' * {2 * MEMORY_LIMIT_BYTES}"), MEMORY_LIMIT_BYTES).status
        == "out-of-memory"
    )


def test_the_root_cgroup_needs_no_scope():
    run = build_confined_command("assert find_cgroup().path.parent == Path('/sys/fs/cgroup')")
    assert (
        try_confined_run(run, MEMORY_LIMIT_BYTES, build_shell_prefix("echo $$ > /sys/fs/cgroup/cgroup.procs")) == "ok"
    )


def test_a_read_only_mount_is_refused():
    prefix = ["unshare", "--mount", *build_shell_prefix("mount -o remount,bind,ro /sys/fs/cgroup")]
    assert "HostError: /sys/fs/cgroup is mounted read-only" in try_confined_run(
        build_confined_command("pass"), MEMORY_LIMIT_BYTES, prefix
    )


def test_tmpfs_is_refused(apply_change, tmp_path):
    apply_change("mkdir mount && mount -t tmpfs none mount && echo data > mount/table", undo="umount mount")
    with pytest.raises(HostError, match="on tmpfs"):
        describe_disk(tmp_path / "mount")
    with pytest.raises(HostError, match="stay cached"):
        make_cold(tmp_path / "mount/table")


def test_device_mapper_on_a_partition_leads_to_the_disk(apply_change, tmp_path):
    apply_change(f"addpart {SPARE} 1 2048 262144", undo=f"udevadm settle; delpart {SPARE} 1")
    apply_change(f"dmsetup create layer --table '0 262144 linear {SPARE}1 0'", undo="dmsetup remove --retry layer")
    apply_change("mke2fs -qF -t ext4 -b 2048 /dev/mapper/layer && blockdev --setra 64 /dev/mapper/layer")
    apply_change("mkdir mount && mount /dev/mapper/layer mount", undo="umount mount")
    disk = describe_disk(tmp_path / "mount")
    assert (disk.name, disk.block_size_bytes, disk.readahead_bytes) == (SPARE.name, 2048, 64 * 512)


def test_btrfs_leads_to_the_disk_and_its_files_can_be_made_cold(apply_change, tmp_path):
    apply_change(
        f"mkfs.btrfs -qf {SPARE} && mkdir mount && mount {SPARE} mount", undo=f"umount mount; wipefs -qa {SPARE}"
    )
    disk = describe_disk(tmp_path / "mount")
    assert (disk.name, disk.file_system, disk.readahead_bytes) == (SPARE.name, "btrfs", 4 * MIB)
    assert measure_cold_read_bytes(tmp_path / "mount/table") == pytest.approx(MIB, rel=0.1)


def test_an_overlay_leads_to_the_disk_of_its_upper_directory(apply_change, tmp_path):
    layers = "lowerdir=$PWD/lower,upperdir=$PWD/upper,workdir=$PWD/spare"
    apply_change(f"mkdir lower upper spare mount && mount -t overlay -o {layers} none mount", undo="umount mount")
    disk = describe_disk(tmp_path / "mount")
    assert (disk.name, disk.file_system) == (describe_disk(tmp_path).name, "overlay on ext4")
    assert measure_cold_read_bytes(tmp_path / "mount/table") == pytest.approx(MIB, rel=0.1)


def measure_cold_read_bytes(table):
    table.write_bytes(b"\1" * MIB)
    make_cold(table)
    return run_confined(build_confined_command(f"Path({str(table)!r}).read_bytes()"), MEMORY_LIMIT_BYTES).bytes_read
