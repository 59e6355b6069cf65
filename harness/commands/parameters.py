"""From the options of `underwood train` to a model's spec."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from algorithms.growing.split_search import ForestSpec
from algorithms.tables.encoding import Floats
from algorithms.training import MODEL_TYPES, Spec, create_spec, create_trainer
from harness.commands.class_weights import get_class_weights
from harness.commands.train import TrainingRequest
from harness.errors import InputError
lazy from algorithms.boosting import BoostingSpec
lazy from algorithms.boosting.positive_class import apply_positive_index, find_positive_index


def get_model_parameters(request: TrainingRequest) -> dict[str, Any]:
    """Return the request's parameters other than the tree count and the seed."""
    return {name: value for name, value in request.parameters.items() if name not in ("trees", "seed")}


def build_model_spec(request: TrainingRequest) -> Spec:
    """Return the spec that `request` describes, or raise InputError. This also imports the model type's trainer."""
    if request.class_weight and not MODEL_TYPES[request.model].supports_weights:
        *others, last = (name for name, entry in MODEL_TYPES.items() if entry.supports_weights)
        raise InputError(f"--model {request.model} takes no --class-weight; {', '.join(others)} and {last} do")
    if request.positive_class is not None and request.model != "boosting":
        raise InputError(f"--model {request.model} takes no --positive-class, which is for boosting's scale_pos_weight")
    valid_names = create_trainer(create_spec(request.model, 1, 0)).list_parameter_names()
    for name in get_model_parameters(request):
        if name not in valid_names:
            raise InputError(f"--model {request.model} has no parameter {name}; it has {', '.join(valid_names)}")
    try:
        return create_spec(
            request.model,
            request.parameters["trees"],
            request.parameters.get("seed", 0),
            **get_model_parameters(request),
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"--model {request.model}: {error}") from None


def resolve_spec(request: TrainingRequest, labels: Sequence[str]) -> tuple[Spec, Floats]:
    """Return the spec for a target with these class `labels`, which are empty for regression, and their weights."""
    spec, class_weights = build_model_spec(request), get_class_weights(request, labels)
    if isinstance(spec, ForestSpec):
        if not labels and "max_features" not in request.parameters:  # scikit-learn's default for regression.
            spec = replace(spec, max_features="all")
    elif isinstance(spec, BoostingSpec):
        try:
            positive_index = find_positive_index(spec, labels, request.positive_class, "--positive-class")
        except ValueError as error:
            raise InputError(str(error)) from None
        spec, factors = apply_positive_index(spec, positive_index)
        class_weights = class_weights if factors is None else class_weights * factors
    return spec, class_weights
