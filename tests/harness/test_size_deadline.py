"""What `underwood size` says of a deadline when simulations time out, and its default for `max_features`."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from harness.cli.application import app
from harness.commands import size
from harness.execution.pool import LocalRunner, TaskResult

DATASET = {"generate": {}, "rows": 14_000}


class FakeRunner(LocalRunner):
    """Each simulation advances its clock by 2 s in a second of real time, up to its builder's time for 2 trees."""

    def __init__(self, **times_s):
        super().__init__()
        self.times_s, self.tasks = times_s, []

    def run_tasks(self, tasks):
        for task in tasks:
            self.tasks.append(task)
            time_s, reached_s = self.times_s.get(task.model.builder, 1.0), 2.0 * task.timeout_s
            finished = {"status": "ok", "time_s": time_s, "bytes_written": 0}
            yield TaskResult(
                task, [finished if time_s <= reached_s else {"status": "timeout", "min_time_s": reached_s}], 0
            )


def test_by_default_a_simulation_is_retried_until_it_decides_the_deadline():
    runner = FakeRunner(streaming=150.0, baseline=1e6)
    sizing = size.estimate_training_costs(DATASET, "pi-4", {"trees": 2}, None, runner, within_s=180)
    min_memory = size.find_min_memory(sizing, 180)
    assert (min_memory["streaming"], min_memory["baseline"]) == (sizing.costs["memory_bytes"].min(), None)
    assert size.list_undecided_builders(sizing, 180) == []
    assert [task.timeout_s for task in runner.tasks if task.model.builder == "baseline"] == [20, 100]
    assert {task.timeout_s for task in runner.tasks if task.model.builder == "combined"} == {20}
    assert "baseline none" in size.format_sizing(sizing, "pi-4", 180)


@pytest.mark.parametrize("timeout_s", [None, 5])
def test_a_timeout_before_the_deadline_is_reported_as_unknown(timeout_s):
    sizing = size.estimate_training_costs(
        DATASET, "pi-4", {"trees": 2}, timeout_s, FakeRunner(baseline=1500.0), within_s=1800
    )
    assert size.list_undecided_builders(sizing, 1800) == ["baseline"]
    assert "baseline unknown" in size.format_sizing(sizing, "pi-4", 1800)


def test_the_output_says_if_less_memory_is_undecided():
    sizing = size.estimate_training_costs(DATASET, "pi-4", {"trees": 2}, None, FakeRunner())
    sizing.costs["stopped"] = sizing.costs["memory_bytes"] < sizing.costs["memory_bytes"].max()
    assert "MiB (unknown below that)" in size.format_sizing(sizing, "pi-4", 1800)


@pytest.mark.parametrize(
    ("task", "options", "expected"),
    [("classification", [], "sqrt"), ("regression", [], "all"), ("regression", ["--max-features", "sqrt"], "sqrt")],
)
def test_the_command_has_scikit_learns_max_features_and_a_verdict_for_each_point(
    task, options, expected, tmp_path, monkeypatch
):
    runner = FakeRunner(baseline=1500.0, reorganized=1e6)
    monkeypatch.setattr("harness.cli.size.LocalRunner", type("Host", (), {"__new__": lambda *_: runner}))
    pd.DataFrame({"x": [0.5, 1.5, 2.5] * 20, "y": [0, 1] * 30}).to_csv(tmp_path / "table.csv", index=False)
    arguments = ["size", str(tmp_path / "table.csv"), "--target=y", f"--task={task}", "--machine=pi-4", "--trees=2"]
    output = json.loads(CliRunner().invoke(app, [*arguments, "--within=30min", "--json", *options]).stdout)
    assert {task.model.spec.max_features for task in runner.tasks} == {expected}
    assert [cost["meets_deadline"] for cost in output["costs"]] == [None, None, True, True, True]
    assert output["undecided_builders"] == ["baseline", "reorganized"]
