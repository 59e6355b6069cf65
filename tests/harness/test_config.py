import re

import pytest
from ruamel.yaml import YAML

from harness.configs.document import read_document
from harness.configs.sweep import build_resolved_config, expand_sweep
from harness.errors import InputError
from sim.units import parse_size

BASE = """\
dataset: {path: plants.csv, target: kind, rows: 1e3}
forest:
  trees: 5
machine: {device: sata-ssd, block_size: 4KiB, prefetch: off, n_over_m: 8}
"""


@pytest.fixture
def read_configs(tmp_path):
    def read_and_expand(text=BASE, *overrides):
        (tmp_path / "run.yaml").write_text(text)
        return [point.config for point in expand_sweep(read_document(tmp_path / "run.yaml", overrides))]

    return read_and_expand


@pytest.mark.parametrize(
    ("text", "size"),
    [("4K", 4096), ("4KiB", 4096), ("4KB", 4000), ("4k", 4096), ("64 MiB", 2**26), ("1.5G", 3 * 2**29), ("12", 12)],
)
def test_sizes_are_parsed_as_in_cgroups_and_docker(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["64 MiB junk", "", "-1K", "MiB", "1,5G", "4iB", "1e999"])
def test_invalid_sizes_are_rejected(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


def test_yaml_scalars_are_coerced_to_the_field_types(read_configs):
    (config,) = read_configs("\ufeff" + BASE.replace("\n", "\r\n"))
    assert (config.dataset.rows, config.machine.prefetch, config.machine.block_size) == (1000, "off", 4096)
    assert read_configs(BASE, "machine.prefetch=false")[0].machine.prefetch == "off"
    assert read_configs(BASE, "dataset.target=2024")[0].dataset.target == "2024"


def test_any_key_can_be_swept_and_the_last_varies_fastest(read_configs):
    sweep = "sweep:\n  machine.device.read_latency_us: [1, 2]\n  forest: {max_depth: [null, 3]}\n"
    values = [(config.machine.device.read_latency_us, config.forest.max_depth) for config in read_configs(BASE + sweep)]
    assert values == [(1, None), (1, 3), (2, None), (2, 3)]


def test_an_override_fixes_a_swept_key_and_a_list_sweeps_one(read_configs):
    configs = read_configs(BASE + "sweep: {builder: [baseline, combined]}", "builder=on-demand", "forest.seed=[0, 1]")
    assert [(config.builder, config.forest.seed) for config in configs] == [("on-demand", 0), ("on-demand", 1)]


def test_an_override_inside_a_swept_key_applies_to_each_of_its_values(read_configs):
    configs = read_configs(BASE + "sweep: {machine.device: [hdd, nvme]}", "machine.device.channels=3")
    assert [(config.machine.device.name, config.machine.device.channels) for config in configs] == [
        ("hdd", 3),
        ("nvme", 3),
    ]
    assert configs[0].machine.device.rpm == 7200


def test_a_list_of_grids_gives_the_runs_of_each(read_configs):
    sweep = "sweep:\n- {forest.seed: [1, 2]}\n- {forest.trees: [9], machine.memory: [1M]}\n"
    assert [(config.forest.seed, config.forest.trees) for config in read_configs(BASE + sweep)] == [
        (1, 5),
        (2, 5),
        (0, 9),
    ]
    with pytest.raises(InputError, match=r"line 7: forest\.trees: must be"):
        read_configs(BASE + sweep.replace("[9]", "[x]"))


def test_setting_one_alternative_clears_the_others(read_configs):
    (config,) = read_configs(BASE + "sweep: {machine.n_over_m: [1, 2]}", "machine.memory=64MiB", "dataset.name=skin")
    assert (config.machine.memory, config.machine.n_over_m) == (2**26, None)
    assert (config.dataset.name, config.dataset.path) == ("skin", None)


@pytest.mark.parametrize(
    "sweep",
    [
        "{machine.device.name: [hdd, nvme], machine.memory: [1M, 2M]}",
        "{machine.name: [pi-4, pi-5]}",
        "{machine: [pi-4, laptop], machine.prefetch: [on, off]}",
        "[{forest.trees: [1, 2]}, {machine.memory: [1M], dataset.name: [skin]}]",
    ],
)
def test_the_resolved_config_gives_the_same_runs(read_configs, tmp_path, sweep):
    expected = read_configs(f"{BASE}sweep: {sweep}", "forest.seed=3")
    document = read_document(tmp_path / "run.yaml", ["forest.seed=3"])
    YAML().dump(build_resolved_config(document, expand_sweep(document)), tmp_path / "resolved.yaml")
    assert read_configs((tmp_path / "resolved.yaml").read_text()) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trees: 5", "trees: true", "line 3: forest.trees: cannot be true"),
        ("trees: 5", "trees: 2.5", "line 3: forest.trees: must be a valid integer"),
        ("trees: 5", "trees: 0", "line 3: forest.trees: must be greater than or equal to 1, not 0"),
        ("trees: 5", "tress: 5", "line 3: forest.tress: unknown key; did you mean trees?"),
        ("trees: 5", "trees: 5\n  trees: 6", 'line 4: not valid YAML: found duplicate key "trees"'),
        ("trees: 5", "trees: [5", "line 4: not valid YAML"),
        ("trees: 5", "max_features: 1.5", "line 3: forest.max_features: must be sqrt, all"),
        ("machine:", "machnie:", "line 4: machnie: unknown key; did you mean machine?"),
        ("sata-ssd", "floppy", "line 4: machine.device: no device is called 'floppy'"),
        ("sata-ssd", "{name: hdd, rpn: 5400}", "line 4: machine.device.rpn: unknown key; did you mean rpm?"),
        ("sata-ssd", "{name: hdd, rpm: -1}", "line 4: machine.device: rpm must be between"),
        ("4KiB", "4KB", "line 4: machine.block_size: a page or block must be a power of two"),
        ("n_over_m: 8", "n_over_m: .nan", "line 4: machine.n_over_m: must be a finite number"),
        ("n_over_m: 8", "n_over_m: 8, memory: 1G", "line 4: machine: give exactly one of memory, n_over_m"),
        ("target: kind, ", "", "line 1: dataset: a path needs `target`"),
        ("forest:", "sweep:\n  forest.seed: [1, x]\nforest:", "line 3: forest.seed: must be a valid integer"),
        ("forest:", "sweep:\n  forest.sead: [1]\nforest:", "line 3: forest.sead: unknown key; did you mean seed?"),
        ("forest:", "sweep:\n  builder: baseline\nforest:", "line 3: builder: a sweep needs a list"),
        ("forest:", "sweep: [builder]\nforest:", "line 2: sweep: must map keys to lists"),
        ("forest:", "builder: fast\nforest:", "line 2: builder: no builder is called 'fast'"),
        (
            "forest:",
            "options: {keep_column: true}\nbuilder: combined\nforest:",
            "line 2: options.keep_column: unknown option for combined",
        ),
        (
            "forest:",
            "options: {keep_columns: 2}\nbuilder: combined\nforest:",
            "line 2: options.keep_columns: must be true or false",
        ),
        (
            "forest:",
            "mode: measured\nsweep:\n  machine.block_size: [4K, 8K]\nforest:",
            "line 4: machine.block_size: a measured run takes it from the host",
        ),
    ],
)
def test_a_bad_config_gives_a_one_line_error_with_the_location_and_the_cause(read_configs, old, new, message):
    with pytest.raises(InputError, match=re.escape(f"run.yaml, {message}")) as error:
        read_configs(BASE.replace(old, new))
    assert "\n" not in str(error.value)


def test_an_invalid_override_is_quoted_in_the_error(read_configs):
    with pytest.raises(InputError, match=re.escape("argument 'forest.trees=many': forest.trees: must be")):
        read_configs(BASE, "forest.trees=many")
    with pytest.raises(InputError, match="has the form key=value"):
        read_configs(BASE, "forest.trees")


@pytest.mark.parametrize("text", ["", "just text", "- a list", "a: " + "[" * 5000, "a: !!python/name:os.system"])
def test_a_file_that_is_not_a_config_is_rejected(read_configs, text):
    with pytest.raises(InputError, match=r"run\.yaml"):
        read_configs(text)


def test_a_huge_sweep_is_rejected_before_it_is_expanded(read_configs):
    with pytest.raises(InputError, match="has 1,000,000 runs; the limit is 100,000"):
        read_configs(BASE, f"forest.seed={list(range(1000))}", f"dataset.seed={list(range(1000))}")
