import base64
import gzip
import hashlib
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness.datasets import CATALOG, CatalogEntry, describe_catalog, load_named, read_table
from harness.datasets.sets.catalog import Download, RemoteFile
from harness.errors import InputError
from sim import HostError

ROWS = b"1,a\n2,b\n3,a\n"
# The rows "n n%2+1" for n below 140, then "111111111 1", packed by compress. The codes widen once.
LZW_CONTENT = base64.b64decode(
    "H52QMEDEUBADhAwFMgQqmGFQAQ2FNRraUHijIQ6FORrGCDgwRsGDMRJ2ZAjyYceIICd2rAjyYseMB2VwRPgRoUiEJBGaRIgSoUqELBG6RAhz"
    "4cwZNWfcnJFzxs4ZPWf8nBF0xtAZRWnMpFGTxk0aOWnspNGTxk8aQWkMpVG0xswaNWvcrJGzxs4aPWv8rBG0xtAaRW3MtFHTxk0bOW3stNHT"
    "xk8bQW0MtVH0xswbNW/cvJHzxs4bPW/8vBH0xtAbRXHMxFETx00cOXHsxNETx08cQXEMxVE0x8wcNXPczJEzx84cPXP8zBE0x9AcRTfO3Fhz"
    "482NOTfu3Nhz48+NQTcO3Rh9o0KP1UOej5E9xvYY3WN8jxE+xvgY0WWel1FdxnUZ2cmwnQzdyfCdDOHJMJ4M0c0wHVIaKXUeUxFuB1WE31EV"
    "4XhYaYTehwUNBA=="
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        content = self.server.files.get(self.path.rpartition("/")[2])
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.max_response_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path, real_data):
    """Point every download in the catalog at a loopback server, and add the set `tiny`.

    `real_data` comes first because it reads UNDERWOOD_DATA.
    """
    monkeypatch.delenv("UNDERWOOD_DATA", raising=False)
    monkeypatch.setenv("UNDERWOOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.request_count, server.max_response_bytes = {}, 0, None
        for name, entry in CATALOG.items():
            if entry.download:
                files = tuple(
                    file._replace(url=build_url(server, get_file_name(file))) for file in entry.download.files
                )
                monkeypatch.setitem(CATALOG, name, replace(entry, download=replace(entry.download, files=files)))
        tiny = Download((serve_file(server, "tiny.data", ROWS),), ("x", "y"))
        monkeypatch.setitem(CATALOG, "tiny", CatalogEntry(3, 1, "classification", "y", "Nobody", tiny))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def build_url(server, name):
    return f"http://127.0.0.1:{server.server_port}/{name}"


def get_file_name(remote):
    return remote.url.rpartition("/")[2]


def serve_file(server, name, content, skip_lines=0):
    server.files[name] = content
    return RemoteFile(build_url(server, name), hashlib.sha256(content).hexdigest(), skip_lines)


def get_availability(name):
    return next(row["where"] for row in describe_catalog() if row["name"] == name)


def test_a_set_downloads_once(server, tmp_path):
    assert get_availability("tiny") == "will download"
    assert server.request_count == 0
    for _ in range(2):
        dataset = load_named("tiny")
        assert_array_equal(dataset.features, [[1], [2], [3]])
        assert_array_equal(dataset.target, [0, 1, 0])
    assert server.request_count == 1
    assert get_availability("tiny") == "downloaded"
    assert [path.name for path in (tmp_path / "cache/data/tiny").iterdir()] == ["tiny.data"]
    assert (dataset.source["sha256"], dataset.source["credit"]) == (hashlib.sha256(ROWS).hexdigest(), "Nobody")


@pytest.mark.parametrize(
    ("files", "max_response_bytes", "cause"),
    [
        ({"tiny.data": ROWS}, 8, r"cannot download .*: IncompleteRead\(8 bytes read, 4 more expected\)"),
        ({"tiny.data": ROWS.replace(b"3", b"4")}, None, "do not match the pinned SHA-256"),
        ({}, None, "cannot download .*: Not Found"),
    ],
)
def test_a_failed_download_leaves_no_file_and_can_be_retried(server, tmp_path, files, max_response_bytes, cause):
    server.files, server.max_response_bytes = files, max_response_bytes
    with pytest.raises(InputError, match=f"tiny: .*{cause}.*UNDERWOOD_DATA"):
        load_named("tiny")
    assert not list(tmp_path.iterdir())
    server.files, server.max_response_bytes = {"tiny.data": ROWS}, None
    assert len(load_named("tiny").target) == 3


def test_an_oversized_response_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.datasets.sets.download._MAX_DOWNLOAD_BYTES", 8)
    with pytest.raises(InputError, match=r"cannot download .*: the response exceeds 8 bytes; try again"):
        load_named("tiny")
    assert not list(tmp_path.iterdir())


READ_CACHED_FILE = """
import sys
from harness.datasets import describe_catalog
from harness.datasets.sets.catalog import RemoteFile
from harness.datasets.sets.download import fetch_file

sys.stdout.buffer.write(fetch_file("tiny", RemoteFile(*sys.argv[1:])))
describe_catalog()
assert not {"pooch", "requests", "ncompress"} & sys.modules.keys()
"""


def test_a_cached_file_needs_no_request_and_no_download_library(server, tmp_path):
    (tmp_path / "cache/data/tiny").mkdir(parents=True)
    (tmp_path / "cache/data/tiny/tiny.data").write_bytes(ROWS)
    [remote] = CATALOG["tiny"].download.files
    command = [sys.executable, "-c", READ_CACHED_FILE, remote.url, remote.sha256]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2]) == ROWS
    assert server.request_count == 0


def test_a_corrupt_cache_file_is_replaced(tmp_path):
    load_named("tiny")
    cached = tmp_path / "cache/data/tiny/tiny.data"
    cached.write_bytes(ROWS[:8])
    assert get_availability("tiny") == "will download"
    assert len(load_named("tiny").target) == 3
    assert cached.read_bytes() == ROWS


def test_a_cache_that_cannot_be_written_names_the_fix(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(HostError, match="set UNDERWOOD_CACHE to a writable directory"):
        load_named("tiny")


def test_remote_files_are_decompressed_concatenated_and_relabelled(server):
    files = (
        serve_file(server, "a.Z", LZW_CONTENT),
        serve_file(server, "b.gz", gzip.compress(b"junk\n-7 2\n"), skip_lines=1),
    )
    download = Download(files, ("x", "y"), " ", {"1": "even", "2": "odd"})
    CATALOG["tiny"] = replace(CATALOG["tiny"], row_count=142, download=download)
    dataset = load_named("tiny")
    assert dataset.features[:, 0].tolist() == [*range(140), 111_111_111, -7]
    assert (dataset.target.tolist(), dataset.classes) == ([0, 1] * 71, ("even", "odd"))


def test_a_local_file_takes_precedence_and_must_be_complete(server, tmp_path, monkeypatch):
    monkeypatch.setenv("UNDERWOOD_DATA", str(tmp_path))
    (tmp_path / "tiny.csv").write_bytes(b"x,y\n" + ROWS)
    assert get_availability("tiny") == "in UNDERWOOD_DATA"
    assert load_named("tiny").source["file"] == "tiny.csv"
    (tmp_path / "tiny.csv").write_bytes(b"x,y\n" + ROWS[:8])
    with pytest.raises(InputError, match=r"tiny\.csv: 2 rows of 1 features, but tiny has 3 of 1"):
        load_named("tiny")
    assert server.request_count == 0


def test_a_set_with_no_checksum_says_what_it_needs():
    assert get_availability("usps") == "needs UNDERWOOD_DATA"
    with pytest.raises(InputError, match=r"put usps\.csv\.gz in the directory that UNDERWOOD_DATA names"):
        load_named("usps")


def test_an_unknown_name_gets_the_closest_match():
    with pytest.raises(InputError, match="did you mean 'covertype'"):
        load_named("CovType")


@pytest.mark.parametrize("name", [name for name, entry in CATALOG.items() if entry.download is None])
def test_prepared_sets_have_the_catalogs_shape(name, real_data, monkeypatch):
    monkeypatch.setenv("UNDERWOOD_DATA", str(real_data(f"{name}.csv.gz").parent))
    assert load_named(name).features.shape == (CATALOG[name].row_count, CATALOG[name].feature_count)


def rebuild_remote_files(name, real_data):
    """Rebuild the bytes of a set's source files, before any compression, from the prepared file."""
    if name == "adult":
        return [gzip.decompress(real_data(f"raw/adult.{part}.gz").read_bytes()) for part in ("data", "test")]
    download = CATALOG[name].download
    header, *lines = gzip.decompress(real_data(f"{name}.csv.gz").read_bytes()).decode().splitlines()
    if not header.endswith(download.column_names[-1]):
        lines = [",".join(line.rsplit(",", 1)[::-1]) for line in lines]
    if name == "casp":
        lines.insert(0, ",".join(f'"{column}"' for column in download.column_names))
    for code, label in download.label_replacements.items():
        lines = [line.replace(label, code) for line in lines]
    first_file_row_count = {"satimage": 4435, "shuttle": 43_500}.get(name, len(lines))
    line_end = "\r\n" if name in ("skin", "poker_train") else "\n"
    return [
        (line_end.join(part) + line_end).replace(",", download.separator).encode()
        for part in (lines[:first_file_row_count], lines[first_file_row_count:])
        if part
    ]


# Compressed bytes cannot be rebuilt, so these files are checked against the published SHA-256 of their contents.
DECOMPRESSED_SHA256 = {
    "covtype.data.gz": "0a9371cef7c964b5475d6053cc3e0894a5aa6f65ad1ed3ecb01c45aa96217945",
    "shuttle.trn.Z": "87b24ee9fb5137e1d417659cf905d84d0e15342bbaa60770f1ae83da1a38200a",
}


@pytest.mark.parametrize("name", [name for name, entry in CATALOG.items() if entry.download])
def test_remote_bytes_match_the_checksum_and_give_the_prepared_set(name, server, real_data):
    entry = CATALOG[name]
    files = []
    for remote, content in zip(entry.download.files, rebuild_remote_files(name, real_data), strict=True):
        files.append(serve_file(server, get_file_name(remote), content, remote.skip_lines))
        assert files[-1].sha256 == DECOMPRESSED_SHA256.get(get_file_name(remote), remote.sha256)
    CATALOG[name] = replace(entry, download=replace(entry.download, files=tuple(files)))
    downloaded, prepared = load_named(name), read_table(real_data(f"{name}.csv.gz"), entry.target)
    assert np.array_equal(downloaded.features, prepared.features, equal_nan=True)
    assert_array_equal(downloaded.target, prepared.target)
    assert (downloaded.feature_names, downloaded.classes) == (prepared.feature_names, prepared.classes)
