"""Loading a builder from this package, a user's file or an entry point. All have the same interface.

A builder's file defines `build(job)`, or any of three stages. Keyword-only parameters are its options.

    grow(growth)              grows one tree, and so decides how rows are loaded
    order_rows(growth)        returns the row order for the rewrite after the first tree; None disables it
    search_split(candidate)   finds one feature's split in a node

A stage that the file leaves out is that of `combined`. docs/plugins.md has the rest.
"""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from algorithms.builders import combined
from algorithms.growing.job import Job
from algorithms.growing.rewrite import rewrite_table
from sim import PluginError
from sim.plugins import find_plugin
from sim.system.source_hash import compute_source_hash, get_source_root

BUILDERS = ("baseline", "reorganized", "on-demand", "combined", "streaming")
ENTRY_POINT_GROUP = "underwood.builders"

_STAGES = ("build", "grow", "order_rows", "search_split")


@dataclass(frozen=True)
class Builder:
    name: str
    stages: dict[str, Callable[..., Any]]
    options: dict[str, Any]
    """The default value of each option."""
    is_approximate: bool
    """Whether its forest may differ from that of the exact builders."""
    is_tree_by_tree: bool
    """Whether a run of two or more trees is a prefix of any run with more trees."""
    source_path: Path
    """Its file, or its package's directory."""

    @property
    def source_hash(self) -> str:
        """The hash of its source. Hashing allocates memory, so a memory-limited run must not read this."""
        return compute_source_hash(self.source_path)

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise PluginError unless each option exists and has its default's type. An int is accepted for a float."""
        for key, value in options.items():
            if key not in self.options:
                raise PluginError(f"{self.name} has no option {key!r}; it has {', '.join(self.options) or 'none'}")
            default = self.options[key]
            if type(value) is not type(default) and (type(value), type(default)) != (int, float):
                rule = "true or false" if isinstance(default, bool) else f"like {default!r}"
                raise PluginError(f"{key} must be {rule}, not {reprlib.repr(value)}")

    def build_forest(self, job: Job, options: Mapping[str, Any]) -> None:
        """Grow the forest of `job`, passing `options` to the stages."""
        self.check_options(options)
        stages = {
            name: partial(stage, **{key: options[key] for key in _get_stage_options(stage) if key in options})
            for name, stage in self.stages.items()
        }
        job.search_split = stages.get("search_split")
        if "build" in stages:
            stages["build"](job)
            return
        table = job.table
        for index in range(job.spec.trees):
            with job.tree(index, table, shuffle=False) as growth:
                stages["grow"](growth)
                if index == 0 and job.spec.trees > 1 and "order_rows" in stages:
                    table = rewrite_table(job, table, stages["order_rows"](growth), job.storage.create)


def find_builder(name: str) -> Builder:
    """Load the builder `name`: a built-in name, the path of a .py file, or an entry point."""
    module = _find_module(name)
    namespace, short_name = vars(module), Path(name).name.removesuffix(".py")
    if not namespace.keys() & _STAGES:
        raise PluginError(f"the builder {short_name} defines none of {', '.join(_STAGES)}")
    functions, stage_names = (
        (namespace, ("build", "search_split")) if "build" in namespace else (vars(combined) | namespace, _STAGES)
    )
    stages = {stage: functions[stage] for stage in stage_names if functions.get(stage) is not None}
    if not all(map(callable, stages.values())) or not stages.keys() & {"build", "grow"}:
        raise PluginError(f"the builder {short_name} has a stage that is not a function; only order_rows may be None")
    options = {key: default for stage in stages.values() for key, default in _get_stage_options(stage).items()}
    for key, default in options.items():
        if type(default) not in (bool, int, float, str):
            raise PluginError(f"the builder {short_name} needs a default for {key}: a boolean, a number or a string")
    flags = bool(namespace.get("APPROXIMATE")), bool(namespace.get("TREE_BY_TREE"))
    return Builder(short_name, stages, options, *flags, get_source_root(module))


def _find_module(name: str) -> ModuleType:
    if name in BUILDERS or name.endswith(".py"):
        return find_plugin(__name__, name)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        known_names = ", ".join([*BUILDERS, *sorted(installed.names)])
        raise PluginError(f"no builder is called {name!r}; give a .py file, or one of {known_names}")
    try:
        module = installed[name].load()
    except Exception as error:
        raise PluginError(f"the builder {name} cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(module, ModuleType):
        raise PluginError(f"the entry point {name} must name a module, not {installed[name].value}")
    return module


def _get_stage_options(stage: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(stage).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
