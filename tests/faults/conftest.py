import shutil

import pytest

from tests.faults.disks import mount_loop_disk


@pytest.fixture(scope="session")
def _session_disk(tmp_path_factory):
    with mount_loop_disk(tmp_path_factory.mktemp("small"), 2**25) as disk:
        yield disk


@pytest.fixture
def disk(_session_disk):
    """A 32 MiB disk with an empty directory named out."""
    output_directory = _session_disk.mount_point / "out"
    _session_disk.resolve_path(output_directory).mkdir()
    yield _session_disk
    _session_disk.clear_faults(output_directory)
    shutil.rmtree(_session_disk.resolve_path(output_directory))
