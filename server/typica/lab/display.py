"""Lays out what `typica analyze` and `typica tune` show at the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from rich.console import Console, Group
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from typica.lab.objective import (
    DEVIATION,
    REP,
    SURPRISAL,
    TAIL,
    TAIL_FROM,
    Floats,
    distance,
    format_with_interval,
    resampled_means,
)
from typica.lab.summary import Histogram, Summary
from typica.lab.tuning import TUNED, OnProgress, Tuning

_BAR_WIDTH = 50


def summary_view(title: str, summary: Summary, ascii_only: bool) -> Group:
    """Lays out the statistics of one text, above a histogram of its deviations."""
    mean = f"mean {summary.mean_deviation:+.2f}"
    spread = f"spread {summary.deviation_spread:.2f}"
    percentiles = [
        f"p{rank} {value:+.1f}" for rank, value in summary.deviation_percentiles.items()
    ]
    distinct = [
        f"{n}-grams {share:.1%}" for n, share in summary.distinct_ngrams.items()
    ]
    figures = Table.grid(padding=(0, 2))
    figures.add_row("tokens", f"{summary.tokens:,}")
    figures.add_row("perplexity", f"{summary.perplexity:,.1f}")
    figures.add_row("deviation", f"{mean}, {spread}")
    figures.add_row("", ", ".join(percentiles))
    figures.add_row("REP", f"{summary.rep:.3f}")
    figures.add_row("distinct", ", ".join(distinct))
    histogram = _histogram_table(summary.histogram, "#" if ascii_only else "█")
    return Group(Text(title, "bold"), figures, "", histogram, "")


def _histogram_table(histogram: Histogram, block: str) -> Table:
    """Draws a row for each nat, which is two of the histogram's bins."""
    counts = np.reshape(histogram.counts, (-1, 2)).sum(axis=1)
    edges = histogram.edges[::2]
    labels = [f"{low:.0f} to {low + 1:2.0f}" for low in edges[:-1]]
    labels[0] = f"below {edges[1]:.0f}"
    labels[-1] = f"above {edges[-2]:.0f}"
    table = Table(
        Column("deviation", justify="right"),
        Column("share", justify="right"),
        "",
        box=None,
    )
    for label, low, count in zip(labels, edges, counts, strict=False):
        bar = block * round(_BAR_WIDTH * count / counts.max())
        colour = "blue" if low < 0 else "yellow"
        share = count / counts.sum()
        table.add_row(label, f"{share:.1%}", Text(bar, colour))
    return table


@contextmanager
def progress_display(console: Console) -> Iterator[OnProgress]:
    """Shows progress as a bar at a terminal, or as a line for each stage in a log."""
    columns = (
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    is_log = not console.is_interactive
    with Progress(*columns, console=console, transient=True, disable=is_log) as bar:
        task = bar.add_task("Reading", total=None)
        first_count_of_stage: dict[str, int] = {}

        def show(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total)
            # Many threads report, and `setdefault` lets only one of them be the first.
            first_count = first_count_of_stage.setdefault(stage, done)
            if is_log and done == first_count:
                console.print(f"{done / total:4.0%} {stage}")

        yield show


def tuning_view(tuning: Tuning) -> Group:
    """Compares the tuned settings with the baselines and the author, with a sample."""
    author = resampled_means(tuning.author)
    means = {name: resampled_means(rows) for name, rows in tuning.measures.items()}
    prompt = (_printable(tuning.sample_prompt), "dim")
    sample = Text.assemble(prompt, " >>", _printable(tuning.sample), "\n")
    return Group(
        f"\nOn {len(tuning.author)} held-out passages, with 95% intervals:\n",
        _measures_table(author, means),
        "",
        _distances_table(author, means),
        "\nThese figures do not judge sense, so read some. "
        "The tuned text starts at >>:\n",
        sample,
    )


def _measures_table(author: Floats, means: dict[str, Floats]) -> Table:
    tail_heading = f"tail (above +{TAIL_FROM:g})"
    table = Table("", "mean deviation", "REP", tail_heading, box=None)
    table.add_row("the author", *measure_cells(author))
    for name, resampled in means.items():
        table.add_row(name, *measure_cells(resampled))
    return table


def _distances_table(author: Floats, means: dict[str, Floats]) -> Table:
    table = Table("", "distance", f"beyond {TUNED}", "perplexity", box=None)
    table.add_row("the author", "", "", perplexity_cell(author))
    tuned_distances = distance(means[TUNED], author)
    for name, resampled in means.items():
        distances = distance(resampled, author)
        distance_cell = format_with_interval(distances, ".1f")
        beyond_cell = ""
        if name != TUNED:
            beyond_cell = format_with_interval(distances - tuned_distances, "+.1f")
        table.add_row(name, distance_cell, beyond_cell, perplexity_cell(resampled))
    return table


def measure_cells(resampled: Floats) -> list[str]:
    """Formats the mean deviation, REP and tail of `resampled_means`, with intervals."""
    return [
        format_with_interval(resampled[:, DEVIATION], "+.2f"),
        format_with_interval(resampled[:, REP], ".3f"),
        format_with_interval(resampled[:, TAIL], ".1%"),
    ]


def perplexity_cell(resampled: Floats) -> str:
    """Formats the perplexity of `resampled_means`, with its interval."""
    return format_with_interval(np.exp(resampled[:, SURPRISAL]), ".0f")


def _printable(text: str) -> str:
    """Replaces line breaks, and anything else that a terminal obeys, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
