import gzip
import struct
from compression import zstd

import pytest

from harness.errors import InputError
from harness.traces import TraceFile

RECORDS = [(4096, 512, 0, 0), (2**63 + 512, 8192, 1, 1), (0, 1024, 0, 0)]
MSR = f"1,web,0,Read,4096,512,9\n2,web,1,Write,{2**63 + 512},8192,9\n3,web,0,Read,0,1024,9\n"
FIO = ["/a add", "/a open", "/a read 4096 512", "/a sync 0 0", f"/b  write\t{2**63 + 512} 8192", "/a read 0 1024 "]
SECTORS = f'"a, b",R,8,1\nc,W,{2**54 + 1},16\n"a, b",R,0,2\n'
HEADER = "op,offset,size\n"


def encode_oracle_records(record_count):
    return b"".join(struct.pack("<IQIq", index, 2**64 - 1 - index, 4096, -1) for index in range(record_count))


@pytest.fixture
def read_trace(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return [row for batch in TraceFile(tmp_path / "t", **options).iter_batches() for row in batch.tolist()]

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        MSR,
        MSR.replace("\n", "\r"),
        "My trace,,,\n" + MSR.replace("\n", ",\n").replace("2,web", "#N/A,web"),
        MSR.replace(",", " ; ").rstrip(),
        "\ufeff" + MSR.replace("\n", "\r\n\r\n"),
        "My trace\n\nTimestamp,Hostname,DiskNumber,Type,Offset,Size,ResponseTime\n# note\n" + MSR + ",,,,,,\n",
        "\n".join(["fio version 2 iolog", *FIO, "/a wait 100 0", "/a close\n"]),
        "\n".join(["fio version 3 iolog", *(f"{index} {line}" for index, line in enumerate(FIO))]),
    ],
)
def test_formats_are_detected_from_content(read_trace, text):
    assert read_trace(text) == RECORDS


def test_columns_are_selected_by_name_or_number_and_have_units(read_trace):
    assert read_trace(SECTORS, columns="volume=1,op=2,offset=3:512,size=4:512") == RECORDS
    assert read_trace("Dev,Kind,LBA,N\n" + SECTORS, columns="volume=dev,op=2,offset=LBA:512,size=n:512B") == RECORDS


def test_an_id_is_a_number_or_any_string(read_trace):
    ids = [row[1] for row in read_trace("time,key\n1,77\n2,cat\n3,Cat\n4,cat\n", columns="id=key")]
    assert [ids.index(object_id) for object_id in ids] == [0, 1, 2, 1]
    assert ids[0] == 77


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_long_traces_are_read_completely_with_any_codec(read_trace, compress):
    assert [row[1] for row in read_trace(compress(encode_oracle_records(40_000)))] == [
        2**64 - 1 - index for index in range(40_000)
    ]
    text = HEADER + "".join(f"r,{index},1\r\n" for index in range(60_000))
    assert [row[0] for row in read_trace(compress(text.encode()))] == list(range(60_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "byte 0: the trace is empty"),
        (encode_oracle_records(20_000)[:-5], "byte 479,976: the trace is truncated"),
        (
            encode_oracle_records(20_000) + b"\1" * 36 + encode_oracle_records(10)[:-12],
            "byte 480,000: this is no oracleGeneral record",
        ),
        (gzip.compress(encode_oracle_records(9000))[:-100], r"byte [\d,]+ after decompression: the data is truncated"),
        (zstd.compress(encode_oracle_records(9000))[:-100], r"byte [\d,]+ after decompression: the data is truncated"),
        (
            gzip.compress(encode_oracle_records(10))[:-8] + bytes(8),
            r"past byte \d+ after decompression: the data is corrupt",
        ),
        (MSR.encode("utf-16"), "must be in UTF-8"),
        (MSR + "4,web,0,Read,40", "line 4: expected 7 fields and found 5"),
        ("0,web,0\n" + MSR, "line 1: expected 7 fields and found 3"),
        (HEADER + "r,1,024,512\n", "line 2: expected 3 fields and found 4"),
        (HEADER + "r,0,1\r\n" * 70_000 + "r,-1,1\n", "line 70002: .* not '-1'"),
        (HEADER + f"r,{2**64},1\n", "line 2: .* not '18446744073709551616'"),
        (HEADER + f"r,{2**64 - 1},2\n", "line 2: the request ends beyond"),
        (HEADER + f"r,0,{2**63}\n", "line 2: the request is larger"),
        (HEADER + "get,0,1\n", "line 2: the operation 'get'"),
        (HEADER + "r" * 300_000, "line 2: it is over"),
        ("fio version 2 iolog\n/a add\n/a read 0\n", "line 3: expected 4 fields and found 3"),
        ("fio version 1 iolog\n", "line 1: expected 'fio version 2"),
        ("a,b\n1,2\n", "line 1: cannot tell the columns .* --columns"),
    ],
    ids=lambda value: value if len(value) < 70 and isinstance(value, str) else "",
)
def test_a_bad_trace_is_refused_with_its_position(read_trace, content, message):
    with pytest.raises(InputError, match=message):
        read_trace(content)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("offset=1", "needs offset and size"), ("offset=x,size=2", "no column 'x'"), ("offset=1:0,size=2", "the unit")],
)
def test_a_bad_mapping_is_refused(read_trace, columns, message):
    with pytest.raises(InputError, match=message):
        read_trace("1,2\n", columns=columns)
