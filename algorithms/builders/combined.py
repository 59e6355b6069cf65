"""On-demand growth over the reorganized copy."""

from algorithms.builders import on_demand
from algorithms.growing.rewrite import order_by_leaf

TREE_BY_TREE = True

grow = on_demand.grow
order_rows = order_by_leaf
