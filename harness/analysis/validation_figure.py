"""The validation's figure: predicted against measured, for bytes read and for time."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from harness.analysis.style import RC_PARAMS, assign_builder_styles, save_figure

_ERROR_BAND = 0.2


def save_validation_figure(table: pd.DataFrame, host_facts: dict[str, Any], directory: Path) -> None:
    """Write validation.png and validation.pdf into `directory`, unless no row of `table` finished."""
    finished = table[table["status"] == "ok"]
    if finished.empty:
        return
    with mpl.rc_context(RC_PARAMS):
        figure = Figure(figsize=(10, 5.6), layout="constrained")
        left, right = figure.subplots(1, 2)
        _draw_panel(left, finished, "bytes_read", "MiB read", 2**20)
        _draw_panel(right, finished, "time_s", "time (s)", 1)
        kernel_version = host_facts["kernel"].split("-")[0]
        title = f"{len(finished)} points on Linux {kernel_version}, cgroup v{host_facts['cgroup_version']}"
        title += f", MGLRU {host_facts['mglru']}; the band is ±{_ERROR_BAND:.0%}"
        missing = f"; {len(table) - len(finished)} missing" * (len(finished) < len(table))
        figure.suptitle(title + missing, fontsize="medium")
        lines = left.lines[1:]  # By default, matplotlib drops a label that starts with an underscore.
        figure.legend(
            lines, [str(line.get_label()) for line in lines], loc="outside lower center", ncols=4, frameon=False
        )
        save_figure(figure, directory, "validation")


def _draw_panel(axes: Axes, finished: pd.DataFrame, name: str, label: str, unit: int) -> None:
    measured, predicted = (finished[f"{source}_{name}"].astype(float) / unit for source in ("measured", "predicted"))
    limits = np.array([min(measured.min(), predicted.min()) / 2, max(measured.max(), predicted.max()) * 2])
    axes.fill_between(limits, limits * (1 - _ERROR_BAND), limits * (1 + _ERROR_BAND), color="0.88", linewidth=0)
    axes.plot(limits, limits, color="0.5", linewidth=0.6)
    for builder, (color, marker) in assign_builder_styles(list(dict.fromkeys(finished["builder"]))).items():
        for prefetch in dict.fromkeys(finished["prefetch"]):
            is_selected = (finished["builder"] == builder) & (finished["prefetch"] == prefetch)
            style: Any = {"color": color, "markerfacecolor": "none" if prefetch == "off" else color}
            if is_selected.any():
                axes.plot(
                    measured[is_selected],
                    predicted[is_selected],
                    marker,
                    label=f"{builder}, prefetch {prefetch}",
                    **style,
                )
    errors = finished[f"{name}_error"].abs()
    axes.set(
        xscale="log", yscale="log", xlim=limits, ylim=limits, xlabel=f"measured {label}", ylabel=f"predicted {label}"
    )
    axes.set_title(f"error: median {errors.median():.1%}, worst {errors.max():.1%}", fontsize="medium")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
