"""With CI=true, a skip fails unless it is marked as not applicable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = {
    "test_missing_module.py": "import pytest\npytest.importorskip('absent_module')\n",
    "test_missing_tool.py": "import pytest\n@pytest.mark.skipif(True, reason='needs a tool')\ndef test_tool(): pass\n",
    "test_arm.py": "from tests.skips import skip_as_inapplicable\ndef test_cpu(): skip_as_inapplicable('ARM')\n",
}


@pytest.mark.parametrize(("ci", "expected"), [("true", "1 skipped, 2 errors in"), ("", "3 skipped in")])
def test_only_ci_fails_an_unexpected_skip(ci, expected, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    for name, source in TESTS.items():
        (tmp_path / name).write_text(source)
    environment = os.environ | {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(expected)
