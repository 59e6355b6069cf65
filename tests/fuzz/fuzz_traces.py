"""A trace is refused with an InputError that gives a location, or its records are within replay's limits.

The first byte chooses the options.
"""

import gzip
import struct
import tempfile
from pathlib import Path

_OPTIONS = [
    {},
    *({"format": name} for name in ("oracleGeneral", "msr", "fio", "csv")),
    {"columns": "volume=1,op=2,offset=3:512,size=4:1G"},
    {"columns": "offset=lba:4K,size=n"},
    {"columns": "id=2"},
]
_MSR_TRACE = b"1,web,0,Read,4096,512,9\n2,web,1,Write,18446744073709550000,1024,9\r\n"
SEEDS = [
    b"\0" + _MSR_TRACE,
    b"\0" + gzip.compress(_MSR_TRACE, mtime=0),
    b"\0" + b"".join(struct.pack("<IQIq", index, index % 2, 4096, -1) for index in range(3)),
    b"\0fio version 2 iolog\n/a add\n/a open\n/a read 0 512\n/a write\t8 1\n",
    b"\0fio version 3 iolog\n1 /a add\n2 /a read 0 512\n",
    b'\0\xef\xbb\xbfA title\n\n"op";offset;size\n# note\nr;0;1\n"w"; 7 ;2',
    b'\5"a, b",R,8,1\nc,W,9,0\n',
    b"\6lba\tn\n1\t2\n",
    b"\7time,key\n1,77\n2,cat\n",
]


def check_input(data):
    from harness.errors import InputError
    from harness.traces import TraceFile
    from sim.replay.records import EXTENT, MAX_EXTENT_BYTES

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data[1:])
        try:
            for batch in TraceFile(Path(file.name), **_OPTIONS[sum(data[:1]) % len(_OPTIONS)]).iter_batches():
                for offset, size_bytes in batch[["offset", "size"]].tolist() if batch.dtype == EXTENT else ():
                    assert 0 <= size_bytes <= MAX_EXTENT_BYTES
                    assert offset + size_bytes <= 2**64
        except InputError as error:
            assert str(error).startswith((f"{Path(file.name).name}, ", "--columns: "))  # noqa: PT017


if __name__ == "__main__":
    from tests.fuzz.runner import run_fuzzer

    run_fuzzer("fuzz_traces")
