"""Tables, splits, forest builders and estimators."""

from algorithms.released_pickles import register_moved_modules
lazy from algorithms.builders import BUILDERS, Builder, find_builder
lazy from algorithms.builders.trainer import check_memory, grow_forest
lazy from algorithms.converters.model_import import import_model
lazy from algorithms.estimators.boosting import GradientBoostingClassifier, GradientBoostingRegressor
lazy from algorithms.estimators.forests import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
lazy from algorithms.estimators.mondrian import MondrianForestClassifier, MondrianForestRegressor
lazy from algorithms.growing.split_search import ForestSpec
lazy from algorithms.models.forest import Forest
lazy from algorithms.models.tree_directory import load_forest
lazy from algorithms.tables.encoding import Encoding, Shape
lazy from algorithms.tables.file import check_table
lazy from algorithms.tables.writer import write_table

__all__ = [
    "BUILDERS",
    "Builder",
    "Encoding",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "Forest",
    "ForestSpec",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "MondrianForestClassifier",
    "MondrianForestRegressor",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "Shape",
    "check_memory",
    "check_table",
    "find_builder",
    "grow_forest",
    "import_model",
    "load_forest",
    "write_table",
]

register_moved_modules()
