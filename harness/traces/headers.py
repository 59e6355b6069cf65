"""The column names of block traces: the role of each, and the public formats that define specific units or values.

Names are compared in lower case without punctuation, so `Disk Number`, `disk_number` and `DiskNumber` are one name.
"""

import re
from typing import NamedTuple

SECTOR_BYTES = 512

_NAMES_BY_ROLE_AND_UNIT = {
    ("offset", 1): "offset offsetbytes byteoffset fileoffset",
    ("offset", SECTOR_BYTES): "lbn offsetsectors",
    ("size", 1): "size sizebytes length lengthbytes bytes requestiosizebytes",
    ("size", SECTOR_BYTES): "sizesectors sectors nrsector nrsectors",
    ("op", 1): "op type rw operation opcode optype iotype requesttype readwrite",
    ("volume", 1): "hostname host disknumber disk diskid device deviceid devicenumber dev major minor "
    "volume volumeid vol lun asu file fileid filename",
}
_ROLE_AND_UNIT_BY_NAME = {name: key for key, names in _NAMES_BY_ROLE_AND_UNIT.items() for name in names.split()}
_IRRELEVANT_NAME = re.compile(
    r".*(time|latency).*"
    r"|(ts|date|arrival|response|duration|elapsed|lat)(s|sec|ms|us|ns)?"
    r"|version|seq|sequence|unnamed0|pid|tid|cpu|process|processname|comm|hash|md5|(comment|note|remark)s?|description"
    # The rest are those of Google's Thesios traces.
    r"|application|iozone|redundancytype|serviceclass|fromflashcache|cachehit|(disk|response)iosizebytes"
)
_ID_NAME = re.compile(r"id|key|url|(obj|object|block|page|item)(id)?")


class PublicFormat(NamedTuple):
    """A CSV format that is distributed with or without its header."""

    header: str
    roles: tuple[str, ...]
    unit_bytes: dict[str, int]


PUBLIC_FORMATS = {
    "systor": PublicFormat("Timestamp,Response,IOType,LUN,Offset,Size", ("", "", "op", "volume", "offset", "size"), {}),
    "alibaba": PublicFormat("device_id,opcode,offset,length,timestamp", ("volume", "op", "offset", "size", ""), {}),
    "tencent": PublicFormat(
        "Timestamp,Offset,Size,IOType,VolumeID",
        ("", "offset", "size", "op", "volume"),
        {"offset": SECTOR_BYTES, "size": SECTOR_BYTES},
    ),
    "spc": PublicFormat(
        "ASU,LBA,Size,Opcode,Timestamp", ("volume", "offset", "size", "op", ""), {"offset": SECTOR_BYTES}
    ),
}


def get_role_and_unit(column_name: str) -> tuple[str, int]:
    """Return a column's role, which is empty for an unknown name, and its unit in bytes."""
    return _ROLE_AND_UNIT_BY_NAME.get(_normalize_name(column_name), ("", 1))


def is_ignored_column(column_name: str) -> bool:
    """Return whether a column of this name is known to affect no replay, as a timestamp or a process id."""
    return _IRRELEVANT_NAME.fullmatch(_normalize_name(column_name)) is not None


def is_id_name(column_name: str) -> bool:
    """Return whether this is a usual name for a column of object ids."""
    return _ID_NAME.fullmatch(_normalize_name(column_name)) is not None


def match_public_format(column_names: list[str]) -> tuple[str, tuple[str, ...]] | None:
    """Return the public format that has these columns in any order, and each column's role."""
    names = [_normalize_name(name) for name in column_names]
    for format_name, public_format in PUBLIC_FORMATS.items():
        role_by_name = dict(
            zip(map(_normalize_name, public_format.header.split(",")), public_format.roles, strict=True)
        )
        if sorted(name for name in names if name in role_by_name) == sorted(role_by_name):
            return format_name, tuple(role_by_name.get(name, "") for name in names)
    return None


def _normalize_name(column_name: str) -> str:
    return re.sub(r"[\W_]", "", column_name.lower())
