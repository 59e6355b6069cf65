"""The columns of text traces: public formats, unrecognised names, repeated headers, and ids as text."""

import json
import re
import shlex

import pytest

from harness.cli.replay import handle_replay
from harness.errors import InputError
from harness.traces import TraceFile

RECORDS = [(4096, 512, 0, 0), (8192, 1024, 1, 1)]
"""Offset, size, and then the volume and the write flag, which are equal."""
SYSTOR_HEADER = "Timestamp,Response,IOType,LUN,Offset,Size\n"
PUBLIC_TRACES = {
    "systor": (SYSTOR_HEADER, "1456103000.1,0.0002,R,0,4096,512\n1456103000.2,0.0002,W,1,8192,1024\n"),
    "alibaba": ("device_id,opcode,offset,length,timestamp\n", "7,R,4096,512,1577808000\n9,W,8192,1024,1577808001\n"),
    "tencent": ("Timestamp,Offset,Size,IOType,VolumeID\n", "1538323200,8,1,0,1063\n1538323200,16,2,1,1627\n"),
    "spc": ("ASU,LBA,Size,Opcode,Timestamp\n", "0,8,512,r,0.000000\n1,16,1024,w,0.000117\n"),
}


@pytest.fixture
def open_trace(tmp_path):
    def write_and_open(text, **options):
        (tmp_path / "trace.csv").write_text(text)
        return TraceFile(tmp_path / "trace.csv", **options)

    return write_and_open


def read_records(trace):
    return [record for batch in trace.iter_batches() for record in batch.tolist()]


def read_id_groups(trace):
    """Return, for each record, the index of the first record with its id."""
    ids = [record[1] for record in read_records(trace)]
    return [ids.index(value) for value in ids]


@pytest.mark.parametrize("format_name", PUBLIC_TRACES)
def test_a_public_format_keeps_its_writes_volumes_and_units(open_trace, format_name):
    header, body = PUBLIC_TRACES[format_name]
    reversed_text = "".join(",".join(line.split(",")[::-1]) + "\n" for line in (header + body).splitlines())
    for text, options in [
        (header + body, {}),
        (header + body, {"format": "csv"}),
        ("A title\n" + reversed_text, {}),
        (body, {"format": format_name}),
    ]:
        trace = open_trace(text, **options)
        assert read_records(trace) == read_records(trace) == RECORDS  # --device reads a trace twice.
        assert trace.format == format_name
    with pytest.raises(InputError, match=f"cannot tell the columns.*--format .*{format_name}"):
        read_records(open_trace(body))


@pytest.mark.parametrize(
    "text",
    [
        "filename,file_offset,application,c_time,io_zone,redundancy_type,op_type,service_class,from_flash_cache,"
        "cache_hit,request_io_size_bytes,disk_io_size_bytes,response_io_size_bytes,start_time,disk_time,latency\n"
        "a1,4096,app,1,WARM,REPLICATED,READ,OTHER,0,1,512,0,512,1.5,0,0.1\n"
        "b2,8192,app,1,WARM,REPLICATED,WRITE,OTHER,0,-1,1024,0,0,1.6,0,0.1\n",
        "ts,pid,process,lbn,sectors,R/W,major,minor,md5\n1,5,gzip,8,1,R,6,0,ab\n2,5,gzip,16,2,W,6,1,cd\n",
        "IO Type;Disk Number;Offset (bytes);Size (sectors);\nRead;0;4096;1;\nWrite;1;8192;2;\n",
        ",op,lun,offset,size,remarks\n0,r,0,4096,512,checked\n1,w,1,8192,1024,\n",
    ],
)
def test_common_column_names_need_no_option(open_trace, text):
    assert read_records(open_trace(text)) == RECORDS


def test_systor_writes_reach_the_device(open_trace, capsys):
    trace = open_trace(SYSTOR_HEADER + "1456103000.1,0.0002,W,0,0,4096\n1456103000.2,0.0002,W,1,0,4096\n")
    handle_replay(trace.path, "1MiB", device="hdd", as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["pages"], report["bytes_written"], report["bytes_read"]) == (2, 8192, 0)


def test_systor_records_without_a_response_are_skipped_and_counted(open_trace):
    trace = open_trace("".join(PUBLIC_TRACES["systor"]) + "1456103000.3,,,0,0,4096\n" * 2)
    assert read_records(trace) == RECORDS
    assert trace.notes == {"trace.csv: records with a blank IOType got no response and are skipped: 2"}
    with pytest.raises(InputError, match="line 2: expected 6 fields and found 3"):
        read_records(open_trace(SYSTOR_HEADER + "1456103000.3,0.0002,\n"))


@pytest.mark.parametrize(
    ("text", "role"),
    [
        ("lun,direction,lbn,size\n0,R,8,512\n1,W,16,1024\n", "op"),
        ("op,Storage Pool,offset,Size (bytes)\nr,a,4096,512\nw,b,8192,1024\n", "volume"),
        ("op,,offset,size\nr,a,4096,512\nw,b,8192,1024\n", "volume"),
    ],
)
def test_an_unrecognised_column_is_refused_with_options_that_work(open_trace, text, role):
    with pytest.raises(InputError, match=r"line 1: the column .* is not recognised.* op=2 or volume=2") as raised:
        read_records(open_trace(text))
    [columns] = shlex.split(re.search(r"--columns (.*), and to use", str(raised.value))[1])
    assert [record[:2] for record in read_records(open_trace(text, columns=columns))] == [(4096, 512), (8192, 1024)]
    assert read_records(open_trace(text, columns=f"{columns},{role}=2")) == RECORDS


@pytest.mark.parametrize(
    "text",
    [
        "time,host,disk,op,lba,blocks,latency\n1,web,0,Read,8,1,9\n",
        "r,0,512\nop,offset,size\nr,512,512\n",
    ],
)
def test_an_unknown_header_or_a_record_is_not_skipped_as_a_title(open_trace, text):
    with pytest.raises(InputError, match="line 1: cannot tell the columns"):
        read_records(open_trace(text))


def test_a_known_column_that_the_mapping_omits_is_reported(open_trace):
    trace = open_trace("op,offset,size\nw,0,512\n", columns="offset=offset,size=size")
    assert read_records(trace) == [(0, 512, 0, 0)]
    assert trace.notes == {"trace.csv: the column 'op' is ignored, since --columns gives it no role"}


def test_a_repeated_header_is_no_record(open_trace):
    assert read_records(open_trace("".join(PUBLIC_TRACES["systor"]) * 3)) == RECORDS * 3
    assert read_id_groups(open_trace("time,key\n1,a\n2,b\n" * 2, columns="id=key")) == [0, 1, 0, 1]


def test_ids_and_volumes_are_text_as_written(open_trace):
    names = ["1", "01", "001", "0", "00", "1.0", "+1", str(2**64 + 1), "01", '"001"', "1"]
    expected = [0, 1, 2, 3, 4, 5, 6, 7, 1, 2, 0]
    assert read_id_groups(open_trace("\n".join(["key", *names, ""]), columns="id=key")) == expected
    records = read_records(open_trace("volume,offset,size\n" + "".join(f"{name},0,1\n" for name in names)))
    assert [record[2] for record in records] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("cat\n77\ncat\n", [0, 1, 0]), ("key\ncat\ncat\n", [0, 0]), ("address\n77\n78\n", [0, 1])],
)
def test_a_first_text_id_is_not_taken_for_a_header(open_trace, text, expected):
    assert read_id_groups(open_trace(text, columns="id=1")) == expected
