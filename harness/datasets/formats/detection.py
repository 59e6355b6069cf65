"""Open a file and detect its format from its content. A format's module is imported only when it is needed."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import islice
from pathlib import Path

from harness.datasets.formats.spill import translate_write_errors
from harness.datasets.limits import ReaderBudget
from harness.datasets.options import Reading
from harness.datasets.reader import InputFile, TableReader, TargetOrSchema
from harness.datasets.text import iter_text_chunks
from harness.errors import InputError

# Arrow's default allocator retains tens of MiB of freed memory. Arrow reads this variable once, on import.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

_BINARY_SIGNATURES = {
    "Parquet": re.compile(rb"PAR1(?![\t\n\r -\xff])"),  # A Thrift field follows the magic, and in CSV more text would.
    "Npy": re.compile(rb"\x93NUMPY"),
}
_NUMBER = rb"[-+]?[.\d]++(?:[eE][-+]?\d++)?"
_TEXT_SIGNATURES = {
    "Arff": re.compile(rb"(?:\s++|%.*+)*+@(?:relation|attribute)\s", re.IGNORECASE),
    # Rows of zeros have only a label, so the first index can be some lines down.
    "Libsvm": re.compile(
        rb"(?:\s++|#.*+|%b[ \t]*+(?=[#\n]))*+(?:%b(?:,\d++)*+[ \t]++)?(?:qid|\d++):[-+.\w]++\s" % (_NUMBER, _NUMBER)
    ),
}
_COMMENTS = re.compile(rb"(?:\s++|[%#].*+)*+")
_CHUNK_BYTES, _MAX_COMMENT_CHUNKS = 2**16, 32


def open_reader(
    input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
) -> TableReader:
    """Return the reader for the detected format of `input_file`."""
    format_name = _detect_format(input_file, reading)
    if format_name != "Csv" and (reading.header, reading.skip_lines, reading.separator) != (None, None, None):
        raise InputError(
            f"{input_file.name}: this is not a CSV file, so leave out the options for a header, lines to skip and a "
            "separator" + "; if it is one, give --separator or dataset.separator" * (format_name == "Libsvm")
        )
    reader_class: type[TableReader] = getattr(
        import_module(f"harness.datasets.formats.{format_name.lower()}_file"), f"{format_name}File"
    )
    return reader_class(input_file, target_or_schema, budget, reading)


def _detect_format(input_file: InputFile, reading: Reading) -> str:
    with input_file.open() as file:
        leading_bytes = file.read(8)
    if format_name := next(
        (format_name for format_name, magic in _BINARY_SIGNATURES.items() if magic.match(leading_bytes)), None
    ):
        return format_name
    if reading.separator:
        return "Csv"
    leading_chunks = islice(iter_text_chunks(input_file, _CHUNK_BYTES), _MAX_COMMENT_CHUNKS)
    head = next((chunk.data for chunk in leading_chunks if not _COMMENTS.fullmatch(chunk.data)), b"")
    return next((format_name for format_name, signature in _TEXT_SIGNATURES.items() if signature.match(head)), "Csv")


@contextmanager
def open_input_file(path: Path, budget: ReaderBudget) -> Iterator[InputFile]:
    """Yield `path` as a file that can be read repeatedly. A pipe is first copied to the scratch directory."""
    with ExitStack() as exit_stack:
        try:
            file = exit_stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{path}: cannot read the file: {error.strerror}") from None
        seekable_path = path
        if not file.seekable():
            with translate_write_errors(budget.scratch_directory):
                copy = exit_stack.enter_context(
                    tempfile.NamedTemporaryFile(prefix="underwood-", dir=budget.scratch_directory)
                )
                shutil.copyfileobj(file, copy)
                copy.flush()
            seekable_path = Path(copy.name)
        yield InputFile(str(path), lambda: seekable_path.open("rb"))
