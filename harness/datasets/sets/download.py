"""The download cache. It stores each remote file unmodified, and returns only content that matches its SHA-256."""

import hashlib
import io
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import pooch

from harness.datasets.sets.catalog import RemoteFile
from harness.errors import InputError
from sim.system.atomic import write_atomically
from sim.system.scratch import get_cache_directory

_TIMEOUT_S = 30
_CHUNK_BYTES = 2**16
_MAX_DOWNLOAD_BYTES = 256 * 2**20  # Far above any file in the catalog: it only stops an unbounded response.


def get_cache_path(name: str, remote: RemoteFile) -> Path:
    """Return the path at which the file `remote` of the data set `name` is cached."""
    return get_cache_directory() / "data" / name / remote.url.rpartition("/")[2]


def read_cached_file(name: str, remote: RemoteFile) -> bytes | None:
    """Return the content of the cached file, or None if it is absent or corrupt. This does not import pooch."""
    with suppress(OSError):
        content = get_cache_path(name, remote).read_bytes()
        if hashlib.sha256(content).hexdigest() == remote.sha256:
            return content
    return None


def fetch_file(name: str, remote: RemoteFile) -> bytes:
    """Return the content of the file `remote` of the data set `name`, and download it if it is not cached."""
    content = read_cached_file(name, remote)
    if content is None:
        content = _download_file(name, remote)
        # pooch neither syncs its file nor applies the umask to it, so it does not write to the cache itself.
        with write_atomically(get_cache_path(name, remote)) as staged_path:
            staged_path.write_bytes(content)
    return content


def _download_file(name: str, remote: RemoteFile) -> bytes:
    fix = f"try again, or put {name}.csv.gz in the directory that UNDERWOOD_DATA names"
    pooch.get_logger().setLevel("WARNING")
    try:
        with tempfile.TemporaryDirectory(prefix="underwood-") as directory:
            return Path(pooch.retrieve(remote.url, remote.sha256, name, directory, downloader=_stream_url)).read_bytes()
    except OSError as error:
        raise InputError(f"{name}: cannot download {remote.url}: {_describe_root_cause(error)}; {fix}") from None
    except ValueError:
        raise InputError(
            f"{name}: the bytes from {remote.url} do not match the pinned SHA-256, "
            f"so the download was truncated or the source has changed; {fix}"
        ) from None


class _SizeLimitedWriter(io.BufferedWriter):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MAX_DOWNLOAD_BYTES:
            raise OSError(f"the response exceeds {_MAX_DOWNLOAD_BYTES:,} bytes")
        return super().write(data)


def _stream_url(url: str, path: Any, _registry: Any) -> None:
    """Run pooch's HTTP downloader with a timeout and a size limit."""
    download = pooch.HTTPDownloader(
        chunk_size=_CHUNK_BYTES, timeout=_TIMEOUT_S, headers={"Accept-Encoding": "identity"}
    )
    with _SizeLimitedWriter(io.FileIO(path, "w")) as file:
        download(url, file, None)


def _describe_root_cause(error: BaseException) -> str:
    """Return the HTTP reason phrase, or else the message of the innermost exception, on one line."""
    if (response := getattr(error, "response", None)) is not None and response.reason:
        return str(response.reason)
    while isinstance(cause := error.__cause__ or error.__context__, Exception):
        error = cause
    return " ".join(str(error).split())
