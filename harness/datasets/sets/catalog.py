"""The public data sets, with their shapes, credits, URLs and file formats.

docs/data.md says where each checksum comes from. A set with no published checksum has no download.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.datasets.dataset import Task


class RemoteFile(NamedTuple):
    url: str
    sha256: str
    skip_lines: int = 0
    """Lines above the first row."""


@dataclass(frozen=True)
class Download:
    files: tuple[RemoteFile, ...]
    """The data set is the concatenation of their rows, in this order."""
    column_names: tuple[str, ...]
    """In the source's order, with the target."""
    separator: str = ","
    label_replacements: Mapping[str, str] = field(default_factory=dict)
    """Maps a label in the last column to its replacement."""


@dataclass(frozen=True)
class CatalogEntry:
    row_count: int
    feature_count: int
    task: Task
    target: str
    credit: str
    download: Download | None = None
    """None for a set that comes only from UNDERWOOD_DATA."""


def _create_uci_file(path: str, sha256: str, skip_lines: int = 0) -> RemoteFile:
    return RemoteFile(f"https://archive.ics.uci.edu/ml/machine-learning-databases/{path}", sha256, skip_lines)


def _generate_names(prefix: str, name_count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{number}" for number in range(1, name_count + 1))


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_COVERTYPE = Download(
    (_create_uci_file("covtype/covtype.data.gz", "614360d0257557dd1792834a85a1cdebfadc3c4f30b011d56afee7ffb5b15771"),),
    (
        *_split_names(
            "Elevation Aspect Slope Horizontal_Distance_To_Hydrology Vertical_Distance_To_Hydrology "
            "Horizontal_Distance_To_Roadways Hillshade_9am Hillshade_Noon Hillshade_3pm "
            "Horizontal_Distance_To_Fire_Points"
        ),
        *_generate_names("Wilderness_Area", 4),
        *_generate_names("Soil_Type", 40),
        "Cover_Type",
    ),
)
_SKIN = Download(
    (_create_uci_file("00229/Skin_NonSkin.txt", "e30c0a845385dcc95a45c45ed263465674a49638e98ef740afd520769c7714a4"),),
    _split_names("B G R class"),
    separator="\t",
)
_SENSORLESS = Download(
    (
        _create_uci_file(
            "00325/Sensorless_drive_diagnosis.txt", "366b8c5c564a5a4d07600db9180d2871f51489104b554f6320781514059f35a9"
        ),
    ),
    (*_generate_names("f", 48), "class"),
    separator=" ",
)
_SHUTTLE = Download(
    (
        _create_uci_file(
            "statlog/shuttle/shuttle.trn.Z", "ffd2cbf221d4982ccc77c674621c23291447f3fd9484c00d8078858965e0e7ed"
        ),
        _create_uci_file(
            "statlog/shuttle/shuttle.tst", "f776934a628d9b94c482cb058a76ddaa63823e0f74aec065813c9dff3b89d661"
        ),
    ),
    (*_generate_names("V", 9), "Class"),
    separator=" ",
    label_replacements=dict(
        zip("1234567", _split_names("Rad.Flow Fpv.Close Fpv.Open High Bypass Bpv.Close Bpv.Open"), strict=True)
    ),
)
_ADULT = Download(
    (
        _create_uci_file("adult/adult.data", "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d"),
        _create_uci_file(
            "adult/adult.test", "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05", skip_lines=1
        ),
    ),
    _split_names(
        "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
        "capital-gain capital-loss hours-per-week native-country income"
    ),
    label_replacements={"<=50K.": "<=50K", ">50K.": ">50K"},
)
_CASP = Download(
    (
        _create_uci_file(
            "00265/CASP.csv", "4277cfcb4e91a181746cbc654f001b57951c9e6a80f4f795fdb5c807e0848f40", skip_lines=1
        ),
    ),
    ("RMSD", *_generate_names("F", 9)),
)
_POKER = Download(
    (
        _create_uci_file(
            "poker/poker-hand-training-true.data", "37becdf87d5f8cbf2b91d6471e965a25b86cb4a6d878c0f94a4025969fca464f"
        ),
    ),
    _split_names("S1 C1 S2 C2 S3 C3 S4 C4 S5 C5 CLASS"),
)
_LETTER = Download(
    (
        _create_uci_file(
            "letter-recognition/letter-recognition.data",
            "2b89f3602cf768d3c8355267d2f13f2417809e101fc2b5ceee10db19a60de6e2",
        ),
    ),
    _split_names(
        "lettr x.box y.box width high onpix x.bar y.bar x2bar y2bar xybar x2ybr xy2br x.ege xegvy y.ege yegvx"
    ),
)
_SATIMAGE = Download(
    (
        _create_uci_file(
            "statlog/satimage/sat.trn", "e896dc88a960fa2404160fc4c3cb3dc53fcf4afd80ba920bf2d261bd42d12613"
        ),
        _create_uci_file(
            "statlog/satimage/sat.tst", "4b9167b8a92baafafed7c8809aef86d0683a5e685c19d98d119fa6974f0f2479"
        ),
    ),
    (*_generate_names("x", 36), "class"),
    separator=" ",
)

CATALOG: dict[str, CatalogEntry] = {
    "covertype": CatalogEntry(
        581_012, 54, "classification", "Cover_Type", "Jock A. Blackard, Colorado State University", _COVERTYPE
    ),
    "wearable": CatalogEntry(165_633, 18, "classification", "class", "Ugulino, Cardador, Vega, Velloso, Milidiu, Fuks"),
    "skin": CatalogEntry(245_057, 3, "classification", "class", "Bhatt, Dhall", _SKIN),
    "sensorless": CatalogEntry(58_509, 48, "classification", "class", "Bator et al.", _SENSORLESS),
    "shuttle": CatalogEntry(58_000, 9, "classification", "Class", "Catlett (Statlog)", _SHUTTLE),
    "adult": CatalogEntry(48_842, 14, "classification", "income", "Becker, Kohavi", _ADULT),
    "casp": CatalogEntry(45_730, 9, "regression", "RMSD", "Rana", _CASP),
    "poker_train": CatalogEntry(25_010, 10, "classification", "CLASS", "Cattral, Oppacher", _POKER),
    "letter": CatalogEntry(20_000, 16, "classification", "lettr", "Slate", _LETTER),
    "usps": CatalogEntry(9_298, 256, "classification", "digit", "LeCun et al."),
    "satimage": CatalogEntry(6_435, 36, "classification", "class", "Srinivasan (Statlog)", _SATIMAGE),
    "dna": CatalogEntry(3_186, 180, "classification", "Class", "Towell, Noordewier, Shavlik (Statlog)"),
}
