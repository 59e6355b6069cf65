"""The training entry point, and the registry of model types.

Every import of project code is lazy: reading the registry costs no start-up time, and a process under a memory limit
loads only the model type that it trains.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

lazy from algorithms.boosting.spec import BoostingSpec
lazy from algorithms.boosting.trainer import BoostingTrainer
lazy from algorithms.builders.trainer import ForestTrainer
lazy from algorithms.growing.split_search import ForestSpec
lazy from algorithms.models.forest import Forest
lazy from algorithms.models.sink import ModelSink
lazy from algorithms.mondrian.forest import MondrianForest
lazy from algorithms.mondrian.spec import MondrianSpec
lazy from algorithms.mondrian.trainer import MondrianTrainer
lazy from algorithms.tables.encoding import Encoding
lazy from algorithms.tables.table import Table, Weighting
lazy from algorithms.trainer import ProgressCallback, Trainer, ignore_progress
lazy from sim import Storage

type Spec = ForestSpec | BoostingSpec | MondrianSpec
type _TrainerClass = Callable[..., Trainer[Any]]
"""An alias is evaluated lazily. As a dataclass field's annotation, `Trainer` would be imported at once."""


@dataclass(frozen=True)
class ModelType:
    """An entry of the registry. The two functions defer their class's import until they are called."""

    load_spec_class: Callable[[], Any]
    """The spec is a dataclass whose first two fields are the tree count and the seed."""
    load_trainer_class: Callable[[], _TrainerClass]
    spec_defaults: Mapping[str, Any] = frozendict()
    supports_weights: bool = True
    is_forest: bool = False
    """Whether its parameters are the forest's options and config section. Any other type's come from `--set`."""


MODEL_TYPES = {
    "forest": ModelType(lambda: ForestSpec, lambda: ForestTrainer, is_forest=True),
    "extra-trees": ModelType(
        lambda: ForestSpec, lambda: ForestTrainer, frozendict(random_cuts=True, bootstrap=None), is_forest=True
    ),
    "boosting": ModelType(lambda: BoostingSpec, lambda: BoostingTrainer),
    "mondrian": ModelType(lambda: MondrianSpec, lambda: MondrianTrainer, supports_weights=False),
}

if TYPE_CHECKING:
    type ModelTypeName = str
else:
    ModelTypeName = Literal[*MODEL_TYPES]  # The choices of the command line and of a config.


def create_spec(model_type: str, tree_count: int, seed: int, /, **parameters: Any) -> Spec:
    """Return a spec for `model_type`, a key of MODEL_TYPES. For boosting, `tree_count` is the number of rounds."""
    entry = MODEL_TYPES[model_type]
    spec: Spec = entry.load_spec_class()(tree_count, seed, **{**entry.spec_defaults, **parameters})
    return spec


def create_trainer(spec: Spec, **trainer_options: Any) -> Trainer[Any]:
    """Return the trainer that is registered for the class of `spec`."""
    for entry in MODEL_TYPES.values():
        if isinstance(spec, entry.load_spec_class()):
            return entry.load_trainer_class()(spec, **trainer_options)
    raise TypeError(f"spec is a {type(spec).__name__}, which no model type in MODEL_TYPES uses")


def train_ensemble(
    table: Table | Path,
    encoding: Encoding,
    spec: Spec,
    storage: Storage,
    sink: ModelSink,
    *,
    weighting: Weighting | None = None,
    on_tree: ProgressCallback | None = None,
    **trainer_options: Any,
) -> None:
    """Train the model that `spec` describes within the budget of `storage`, and add its trees to `sink`.

    `table` is open on `storage`, or is the path of a table file that the caller has verified. Trees that `sink` already
    has are skipped. `trainer_options` go to the trainer's constructor, such as `builder` to ForestTrainer's.
    """
    trainer = create_trainer(spec, **trainer_options)
    with (
        trainer.open_table(storage, table, encoding.shape) if isinstance(table, Path) else nullcontext(table) as opened
    ):
        weighted_table = opened._replace(weighting=weighting or opened.weighting)
        trainer.train(storage, weighted_table, encoding, sink, on_tree or ignore_progress)


def restore_model_type(forest: Forest) -> Forest:
    """Return stored trees as the subclass of Forest that predicts from them."""
    return MondrianForest.of(forest) if forest.has_node_statistics else forest
