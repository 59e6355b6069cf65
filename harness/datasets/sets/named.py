"""Load a public data set by name, from the directory in UNDERWOOD_DATA or else from its source."""

import difflib
import os
import re
from dataclasses import replace
from pathlib import Path

lazy import ncompress

from harness.datasets.dataset import Dataset
from harness.datasets.in_memory import read_csv_text, read_table
from harness.datasets.sets.catalog import CATALOG, CatalogEntry, Download
from harness.datasets.sets.download import fetch_file, read_cached_file
from harness.datasets.text import decode_text
from harness.errors import InputError

_LZW_MAGIC = b"\x1f\x9d"
"""The first bytes of a .Z file from Unix `compress`."""


def load_named(name: str) -> Dataset:
    """Return the catalog's data set `name`. Apart from `source`, a local file and a download give the same result."""
    if name not in CATALOG:
        close_matches = difflib.get_close_matches(name.lower(), CATALOG, n=1)
        hint = f"did you mean {close_matches[0]!r}?" if close_matches else f"the names are {', '.join(CATALOG)}"
        raise InputError(f"no data set is named {name!r}; {hint}")
    entry = CATALOG[name]
    if path := _find_local_file(name):
        dataset = read_table(path, entry.target, entry.task)
    elif entry.download:
        dataset = _download_dataset(name, entry, entry.download)
    else:
        raise InputError(
            f"{name}: this set has no download with a trusted checksum; "
            f"put {name}.csv.gz in the directory that UNDERWOOD_DATA names"
        )
    row_count, feature_count = dataset.features.shape
    if (row_count, feature_count) != (entry.row_count, entry.feature_count):
        raise InputError(
            f"{path or name}: {row_count:,} rows of {feature_count} features, "
            f"but {name} has {entry.row_count:,} of {entry.feature_count}; "
            "replace the file, or read it with dataset.path"
        )
    return replace(dataset, source={"name": name, **dataset.source, "credit": entry.credit})


def describe_catalog() -> list[dict[str, str]]:
    """Return a table row for each set. Nothing is downloaded."""
    return [
        {
            "name": name,
            "rows": f"{entry.row_count:,}",
            "features": str(entry.feature_count),
            "task": entry.task,
            "where": _describe_availability(name, entry),
            "credit": entry.credit,
        }
        for name, entry in CATALOG.items()
    ]


def _describe_availability(name: str, entry: CatalogEntry) -> str:
    if _find_local_file(name):
        return "in UNDERWOOD_DATA"
    if entry.download is None:
        return "needs UNDERWOOD_DATA"
    return "downloaded" if all(read_cached_file(name, remote) for remote in entry.download.files) else "will download"


def _find_local_file(name: str) -> Path | None:
    directory = os.environ.get("UNDERWOOD_DATA")
    if not directory:
        return None
    paths = (Path(directory, name + suffix).expanduser() for suffix in (".csv.gz", ".csv"))
    try:
        return next((path for path in paths if path.is_file()), None)
    except OSError as error:
        raise InputError(f"UNDERWOOD_DATA: cannot look in {directory}: {error.strerror}") from None


def _download_dataset(name: str, entry: CatalogEntry, download: Download) -> Dataset:
    parts = [download.separator.join(download.column_names) + "\n"]
    for remote in download.files:
        content = fetch_file(name, remote)
        text = decode_text(ncompress.decompress(content) if content.startswith(_LZW_MAGIC) else content, remote.url)
        for old, new in download.label_replacements.items():
            text = re.sub(rf"{download.separator} ?{re.escape(old)}\n", f"{download.separator}{new}\n", text)
        parts.append(text.split("\n", remote.skip_lines)[-1])
    source = {
        "url": " ".join(remote.url for remote in download.files),
        "sha256": " ".join(remote.sha256 for remote in download.files),
    }
    return read_csv_text("".join(parts), name, entry.target, entry.task, source)
