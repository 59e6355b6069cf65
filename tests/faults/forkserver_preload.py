"""The modules and kernels that the fork server loads once, so that each forked command starts quickly."""

import tempfile
from functools import partial
from pathlib import Path

import harness.api
import harness.cli.application  # noqa: F401
import tests.harness.cli_helpers  # noqa: F401
from algorithms.warm_up import warm_up_training
from harness.commands import ingest_stage, training_stage  # noqa: F401
from harness.commands.out_of_bag import compute_oob_summary
from harness.commands.train import TrainingRequest
from sim import HostStorage, MachineSpec, SimulatedStorage

with tempfile.TemporaryDirectory() as _scratch_directory:
    ingest_stage.warm_up_stage(
        TrainingRequest(Path(), "", None, [], {"trees": 1, "seed": 0}, None, 1), Path(_scratch_directory)
    )
    _directory = Path(_scratch_directory)
    _score_out_of_bag = partial(compute_oob_summary, available_bytes=2**24, thread_count=1)
    warm_up_training("forest", 4, partial(HostStorage, _directory), _directory, on_model=_score_out_of_bag)
    warm_up_training(
        "forest", 4, lambda memory_bytes: SimulatedStorage(MachineSpec(memory_bytes)), _directory, builder="on-demand"
    )
