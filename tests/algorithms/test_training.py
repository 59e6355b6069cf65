"""The training entry point, for each model type in the registry."""

import numpy as np
import pytest

from algorithms import write_table
from algorithms.models.model_file import ModelWriter
from algorithms.models.tree_directory import TreeDirectory
from algorithms.training import MODEL_TYPES, create_spec, create_trainer, restore_model_type, train_ensemble
from sim import HostStorage


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_both_file_sinks_receive_the_same_model_and_each_tree_is_reported(model_type, tmp_path):
    features = np.random.default_rng(0).random((200, 3))
    encoding = write_table(tmp_path / "table", features, features[:, 0] > 0.5, 2)
    spec, storage, hashes = create_spec(model_type, 3, 0), HostStorage(tmp_path, 2**26), set()
    with (tmp_path / "model").open("w+b") as file:
        for sink in (ModelWriter(file, encoding), TreeDirectory(storage, tmp_path, encoding)):
            reported_indexes = []
            train_ensemble(tmp_path / "table", encoding, spec, storage, sink, on_tree=reported_indexes.append)
            assert reported_indexes == [0, 1, 2]
            hashes.add(restore_model_type(sink.to_forest()).compute_hash())
    assert len(hashes) == 1


def test_a_spec_of_an_unregistered_class_is_rejected():
    with pytest.raises(TypeError, match="spec is a dict, which no model type"):
        create_trainer({})
