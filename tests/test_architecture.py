"""docs/architecture.md lists the layers that import-linter enforces."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("package", ["harness", "algorithms", "sim"])
def test_the_documented_layers_equal_the_import_contract(package):
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (contract,) = (contract for contract in contracts if contract.get("containers") == [package])
    section = (ROOT / "docs/architecture.md").read_text().split(f"## `{package}`\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert [" | ".join(re.findall(r"`(\w+)`", cell)) for cell in first_cells] == contract["layers"]
    assert contract["exhaustive"]
