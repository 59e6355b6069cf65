"""A forest as an ONNX graph: one TreeEnsemble in float64, so that no threshold is rounded, and then the link.

The input `features` has a row of doubles for each case. A regression's output is `value`. A classifier's are
`probabilities` and `class`, which counts from 0.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from algorithms.errors import ModelError
from algorithms.models.combination import LOGISTIC_THRESHOLDS
from algorithms.models.forest import Forest
from algorithms.trees.decision_tree import DecisionTree
from sim import kernel

_OPSETS, _IR_VERSION = {"": 21, "ai.onnx.ml": 5}, 10
_MAX_BYTES, _MAX_SPLIT_BYTES = 2**31 - 2**24, 48
"""A protocol buffer is limited to 2 GiB."""
_SPLIT_ATTRIBUTES = "featureids missing_value_tracks_true truenodeids trueleafs falsenodeids falseleafs"


def to_onnx(forest: Forest, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """Return `forest` as an ONNX model, with `metadata` as its properties."""
    if forest.has_node_statistics:
        raise ModelError("a Mondrian forest predicts from every node of a path, which ONNX's trees cannot do")
    if forest.combination.link == "median":
        raise ModelError("an AdaBoost regression takes a weighted median of its trees, which ONNX's trees cannot do")
    graph, row_dimension = _GraphBuilder(_build_ensemble_node(forest)), "rows"
    results = _add_link(graph, forest)
    if forest.classes:
        output_specs = [
            ("class", TensorProto.INT64, [row_dimension]),
            ("probabilities", TensorProto.DOUBLE, [row_dimension, forest.classes]),
        ]
    else:
        output_specs = [("value", TensorProto.DOUBLE, [row_dimension])]
    for result, (name, *_) in zip(results, output_specs, strict=True):
        graph.nodes.append(helper.make_node("Identity", [result], [name]))
    inputs = [helper.make_tensor_value_info("features", TensorProto.DOUBLE, [row_dimension, forest.features])]
    outputs = [helper.make_tensor_value_info(*arguments) for arguments in output_specs]  # type: ignore[arg-type]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "forest", inputs, outputs, graph.constants),
        producer_name="underwood",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*arguments) for arguments in _OPSETS.items()],
    )
    helper.set_model_props(model, dict(metadata))
    return model


class _GraphBuilder:
    def __init__(self, first_node: onnx.NodeProto) -> None:
        self.nodes, self.constants = [first_node], list[TensorProto]()

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is an earlier result's name, or a constant. Return the new result's name."""
        names = []
        for operand in inputs:
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(np.asarray(operand), f"constant_{len(self.constants)}"))
            names.append(operand if isinstance(operand, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(operator, names, [f"step_{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])


def _add_link(graph: _GraphBuilder, forest: Forest) -> list[str]:
    link, start, tie_rule = forest.combination.link, forest.combination.start, forest.combination.tie_rule
    scores = graph.add_node("Add", "sums", np.array(start, float)) if start else "sums"
    if (divisor := forest.combination.compute_divisor(forest.trees)) != 1:
        scores = graph.add_node("Div", scores, divisor)
    outputs = scores
    if link == "exp":
        outputs = graph.add_node("Exp", outputs)
    elif link == "isolation":
        score = graph.add_node("Pow", 0.5, outputs)
        is_inlier = graph.add_node(
            "LessOrEqual", graph.add_node("Gather", score, 0, axis=1), float(forest.combination.cutoff)
        )
        probabilities = graph.add_node("Concat", score, graph.add_node("Sub", 1.0, score), axis=1)
        return [graph.add_node("Cast", is_inlier, to=TensorProto.INT64), probabilities]
    elif link not in ("identity", "mean"):
        outputs = graph.add_node(
            "Softmax", scores if link == "softmax" else graph.add_node("Mul", scores, [0.0, 1.0]), axis=1
        )
    if link == "logistic" and tie_rule != "first":
        is_positive = graph.add_node(
            "Greater", graph.add_node("Gather", scores, 0, axis=1), LOGISTIC_THRESHOLDS[tie_rule]
        )
        return [graph.add_node("Cast", is_positive, to=TensorProto.INT64), outputs]
    if forest.classes:
        return [graph.add_node("ArgMax", outputs if tie_rule == "first" else scores, axis=1, keepdims=0), outputs]
    return [graph.add_node("Gather", outputs, -1, axis=1)]


def _build_ensemble_node(forest: Forest) -> onnx.NodeProto:
    """Return the TreeEnsemble node. ONNX numbers splits consecutively across trees, and leaves likewise."""
    tree_arrays: list[list[NDArray[Any]]] = []
    roots, split_count, leaf_count = [], 0, 0
    for tree in forest:
        for nodes, is_internal, left, votes in _iter_single_vote_trees(tree):
            onnx_ids = (
                np.where(is_internal, split_count + is_internal.cumsum(), leaf_count + (~is_internal).cumsum()) - 1
            )
            split_arrays = tree.feature[nodes[is_internal]].clip(0), tree.missing_left[nodes[is_internal]]
            children = onnx_ids[left], ~is_internal[left], onnx_ids[left + 1], ~is_internal[left + 1]
            # A leaf without a vote has the number -1, and so gets the zero at the end.
            vote_arrays = np.append(tree.vote_output, 0)[votes], np.append(tree.vote_value, 0.0)[votes]
            tree_arrays.append([*split_arrays, *children, *vote_arrays, tree.threshold[nodes[is_internal]]])
            roots.append(split_count)
            split_count, leaf_count = split_count + len(left), leaf_count + len(votes)
        if split_count * _MAX_SPLIT_BYTES > _MAX_BYTES:
            raise ModelError(
                "the model is too large for an ONNX file, whose limit is 2 GiB; use fewer or smaller trees"
            )
    *integer_arrays, weights, thresholds = map(np.concatenate, zip(*tree_arrays, strict=True))
    node = helper.make_node(
        "TreeEnsemble",
        ["features"],
        ["sums"],
        domain="ai.onnx.ml",
        n_targets=forest.combination.count_sums(forest.classes),
        tree_roots=roots,
        nodes_splits=numpy_helper.from_array(thresholds),
        nodes_modes=numpy_helper.from_array(np.zeros(split_count, np.uint8)),  # 0 is BRANCH_LEQ.
        leaf_weights=numpy_helper.from_array(weights),
    )
    for name, values in zip(
        [*(f"nodes_{name}" for name in _SPLIT_ATTRIBUTES.split()), "leaf_targetids"], integer_arrays, strict=True
    ):
        node.attribute.add(name=name, type=onnx.AttributeProto.INTS).ints.extend(values.astype(int).tolist())
    return node


def _iter_single_vote_trees(tree: DecisionTree) -> Iterator[tuple[NDArray[Any], ...]]:
    """Yield one tree for each leaf's first vote, one for its second, and so on, since an ONNX leaf has one vote.

    Each is pruned where no leaf below has that vote. It is yielded as its nodes, their internal-node mask, the
    internal nodes' left children as indexes into the nodes, and the leaves' votes.
    """
    vote_counts = np.diff(tree.first_vote)
    max_vote_counts = vote_counts.astype(np.int64)
    _propagate_subtree_max(tree, max_vote_counts)
    if tree.feature[0] < 0:  # ONNX starts at a split, so this one's children are both the leaf.
        for vote in range(max(1, vote_counts[0])):
            yield np.zeros(3, int), np.arange(3) == 0, np.ones(1, int), np.full(2, vote if vote_counts[0] else -1)
        return
    for vote in range(max(1, max_vote_counts[0])):
        is_split = (tree.feature >= 0) & ((max_vote_counts > vote) | (np.arange(len(max_vote_counts)) == 0))
        nodes = np.sort(np.concatenate([[0], tree.left[is_split], tree.left[is_split] + 1]))
        is_internal, left = is_split[nodes], np.searchsorted(nodes, tree.left[is_split])
        yield (
            nodes,
            is_internal,
            left,
            np.where(vote_counts > vote, tree.first_vote[:-1] + vote, -1)[nodes[~is_internal]],
        )


@kernel
def _propagate_subtree_max(tree: DecisionTree, max_vote_counts: NDArray[np.int64]) -> None:
    for node in range(len(max_vote_counts) - 1, -1, -1):
        if tree.feature[node] >= 0:
            max_vote_counts[node] = max(max_vote_counts[tree.left[node]], max_vote_counts[tree.left[node] + 1])
