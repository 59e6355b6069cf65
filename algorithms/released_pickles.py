"""The migration for pickles of release 0.1.0, which name three classes by modules that have since moved.

Those pickles also name DecisionTree, Learner and MondrianSpec. If one of them moves, add its released module here.
"""

import sys
from importlib import import_module
from types import ModuleType

_CURRENT_MODULE_BY_RELEASED_NAME = {
    "algorithms.trees.forest": "algorithms.models.forest",
    "algorithms.trees.combination": "algorithms.models.combination",
    "algorithms.exchange.imported": "algorithms.converters.imported_model",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name not in ("Forest", "Combination", "ImportedModel"):
            raise AttributeError(f"module {self.__name__!r} exists only for released pickles, and has no {name!r}")
        moved_class: type = getattr(import_module(_CURRENT_MODULE_BY_RELEASED_NAME[self.__name__]), name)
        return moved_class


def register_moved_modules() -> None:
    """Let `pickle` find each moved class under its released module name."""
    removed_package = "algorithms.exchange"  # An import fails unless the module's parent can be imported too.
    sys.modules[removed_package] = ModuleType(removed_package)
    sys.modules.update({name: _MovedModule(name) for name in _CURRENT_MODULE_BY_RELEASED_NAME})
