"""A node's candidate features: the first `max_features` non-constant ones, in an order hashed from its identity.

A feature that is found constant is marked, and the node's descendants inherit the mark. The mark saves passes and
changes no split, so it does not matter at which node a builder sets it.
"""

from algorithms.growing.hashing import draw_random
from algorithms.growing.split_search import SearchState
from algorithms.tables.sorting import sort_by_key
from sim import STEP, Machine, charge, helper, inline

_FEATURE_BITS = 15


@inline
def _is_feature_constant(search: SearchState, feature: int) -> bool:
    return bool((search.constant_mask[feature >> 6] >> (feature & 63)) & 1)


@inline
def mark_feature_constant(search: SearchState, feature: int) -> None:
    """Mark `feature` as constant, and request a replacement unless constant features count as candidates."""
    search.constant_mask[feature >> 6] |= -(2**63) if feature & 63 == 63 else 1 << (feature & 63)
    if not search.params["count_constants"]:
        search.node["remaining_count"] += 1


@inline
def compute_feature_rank(identity: int, feature: int) -> int:
    """Return the sort key of `feature` in the node with this `identity`. Its low bits are the feature."""
    return draw_random(identity, 2 + feature) >> _FEATURE_BITS << _FEATURE_BITS | feature


@inline
def get_rank_feature(rank: int) -> int:
    return rank & ((1 << _FEATURE_BITS) - 1)


@helper
def order_features(machine: Machine | None, search: SearchState) -> None:
    """Sort the node's eligible features by rank, and reset its candidate counters."""
    node, order, count = search.node, search.feature_order.data, 0
    for feature in range(search.params["features"]):
        if search.params["count_constants"] or not _is_feature_constant(search, feature):
            order[2 * count] = compute_feature_rank(node["identity"], feature)
            order[2 * count + 1] = feature
            count += 1
    charge(machine, STEP, 3 * search.params["features"])
    sort_by_key(machine, search.feature_order, count, 0, search.sort_stack)
    node["eligible_count"], node["drawn_count"], node["remaining_count"] = count, 0, search.params["max_features"]


@inline
def draw_next_candidate(search: SearchState) -> int:
    """Return the next candidate, or -1 if the node has enough, assuming that none drawn so far is constant."""
    node = search.node
    while node["remaining_count"] > 0 and node["drawn_count"] < node["eligible_count"]:
        feature = int(search.feature_order.data[2 * node["drawn_count"] + 1])
        node["drawn_count"] += 1
        node["remaining_count"] -= 1
        if not _is_feature_constant(search, feature):
            return feature
    return -1


@inline
def compute_child_identity(identity: int, side: int) -> int:
    """Return the identity of the left (`side` 0) or right (1) child. Draws from 2 on order the features."""
    return draw_random(identity, side)
