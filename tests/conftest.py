import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.skips import fail_unexpected_skip, skip_as_inapplicable

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.fixture(scope="session")
def real_data():
    """Return a function from a file's name to its path in the directory of public data."""
    directory = os.environ.get("UNDERWOOD_DATA")

    def find_file(name):
        if not directory:
            skip_as_inapplicable(f"needs {name}, and UNDERWOOD_DATA is not set")
        if not Path(directory, name).exists():
            pytest.skip(f"needs {name} in the directory that UNDERWOOD_DATA names")
        return Path(directory, name)

    return find_file
