"""Compare each builder with a reference builder. Runs are paired by their settings and seed."""

from pathlib import Path

import pandas as pd

from harness.analysis.figures import save_figures
from harness.analysis.measures import CONFIDENCE_LEVEL, aggregate_seeds, compute_measures, find_sweep_axes
from harness.analysis.style import format_setting
from harness.configs.figure import FigureConfig, Panel
from harness.errors import InputError
from harness.results.csv_tables import write_csv_table

_FILE_STEM = "compare"
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-`'"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "×": r"$\times$", "≥": r"$\geq$"}
    | dict.fromkeys(map(chr, [*range(32), 127]), " ")
)


def check_reference(runs: pd.DataFrame, against: str) -> None:
    """Raise InputError unless `runs` include the builder `against` and at least one other."""
    builders = runs["builder"].unique().tolist()
    if against not in builders or len(builders) < 2:
        raise InputError(f"cannot compare against {against!r}: the runs' builders are {', '.join(builders)}")


def compare_builders(runs: pd.DataFrame, against: str) -> pd.DataFrame:
    """Return a row per other builder and setting: time, time reduction and speed-up, with confidence intervals."""
    check_reference(runs, against)
    keys, measures = [*find_sweep_axes(runs), "builder"], compute_measures(runs, against)
    other_runs = measures[measures["builder"] != against]
    table = aggregate_seeds(other_runs, keys, "cut")[[*keys, "seeds"]]
    for measure in ("time_s", "cut", "speed_up"):
        statistics = aggregate_seeds(other_runs, keys, measure)
        table[measure] = statistics["mean"]
        for statistic in ("low", "high", "at_least"):
            table[f"{measure}_{statistic}"] = statistics[statistic]
    return table


def create_comparison_config(against: str) -> FigureConfig:
    """Return the config of the figure that shows time reduction and speed-up relative to `against`."""
    return FigureConfig(name=_FILE_STEM, against=against, panels=[Panel(y=["cut"]), Panel(y=["speed_up"])])


def save_comparison(runs: pd.DataFrame, against: str, directory: Path) -> pd.DataFrame:
    """Write the figure, and the table as CSV and LaTeX, into `directory`. Return the table with formatted cells."""
    table = compare_builders(runs, against)
    save_figures(runs, create_comparison_config(against), directory)
    write_csv_table(table, directory / f"{_FILE_STEM}.csv")
    text = _format_table(table)
    rows = [
        " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in [text.columns, *text.to_numpy()]
    ]
    lines = [
        f"% Against {against!r}. In brackets: {CONFIDENCE_LEVEL:.0%} intervals over seeds. "
        "Needs \\usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{'l' * (len(text.columns) - 4)}rrrr}}",
        *[r"\toprule", rows[0], r"\midrule", *rows[1:], r"\bottomrule", r"\end{tabular}"],
    ]
    (directory / f"{_FILE_STEM}.tex").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return text


def _format_table(table: pd.DataFrame) -> pd.DataFrame:
    keys = table.columns[: table.columns.tolist().index("seeds") + 1]
    text = pd.DataFrame(
        {"N/M" if key == "n_over_m" else key: [format_setting(key, value) for value in table[key]] for key in keys}
    )
    for measure, heading, digit_count in (
        ("time_s", "time (s)", 2),
        ("cut", "cut (%)", 1),
        ("speed_up", "speed-up (×)", 2),
    ):
        statistics = table[[measure, f"{measure}_low", f"{measure}_high", f"{measure}_at_least"]]
        text[heading] = [_format_interval(digit_count, *row) for row in statistics.to_numpy(float)]
    return text


def _format_interval(digit_count: int, mean: float, low: float, high: float, lower_bound: float) -> str:
    if pd.isna(mean):
        return "" if pd.isna(lower_bound) else f"≥ {lower_bound:,.{digit_count}f}"
    return f"{mean:,.{digit_count}f}" + (
        "" if pd.isna(low) else f" ({low:,.{digit_count}f} to {high:,.{digit_count}f})"
    )
