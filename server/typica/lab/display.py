"""What `typica analyze` and `typica tune` show at the terminal."""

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
    resampled_means,
    with_interval,
)
from typica.lab.summary import Histogram, Summary
from typica.lab.tuning import TUNED, OnProgress, Tuning

_BAR_WIDTH = 50


def summary_view(title: str, summary: Summary, ascii_only: bool) -> Group:
    percentiles = (
        f"p{rank} {value:+.1f}" for rank, value in summary.deviation_percentiles.items()
    )
    distinct = (
        f"{n}-grams {share:.1%}" for n, share in summary.distinct_ngrams.items()
    )
    figures = Table.grid(padding=(0, 2))
    figures.add_row("tokens", f"{summary.tokens:,}")
    figures.add_row("perplexity", f"{summary.perplexity:,.1f}")
    figures.add_row(
        "deviation",
        f"mean {summary.mean_deviation:+.2f}, spread {summary.deviation_spread:.2f}",
    )
    figures.add_row("", ", ".join(percentiles))
    figures.add_row("REP", f"{summary.rep:.3f}")
    figures.add_row("distinct", ", ".join(distinct))
    histogram = _histogram(summary.histogram, "#" if ascii_only else "█")
    return Group(Text(title, "bold"), figures, "", histogram, "")


def _histogram(histogram: Histogram, block: str) -> Table:
    """A row for each nat, which is two of the bins."""
    counts, edges = (
        np.reshape(histogram.counts, (-1, 2)).sum(axis=1),
        histogram.edges[::2],
    )
    labels = [f"{low:.0f} to {low + 1:2.0f}" for low in edges[:-1]]
    labels[0], labels[-1] = f"below {edges[1]:.0f}", f"above {edges[-2]:.0f}"
    table = Table(
        Column("deviation", justify="right"),
        Column("share", justify="right"),
        "",
        box=None,
    )
    for label, low, count in zip(labels, edges, counts, strict=False):
        bar = block * round(_BAR_WIDTH * count / counts.max())
        table.add_row(
            label,
            f"{count / counts.sum():.1%}",
            Text(bar, "blue" if low < 0 else "yellow"),
        )
    return table


@contextmanager
def progress_on(console: Console) -> Iterator[OnProgress]:
    """A bar at a terminal, and a line for each stage in a log."""
    columns = (
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_interactive
    ) as bar:
        task = bar.add_task("Reading", total=None)
        stages: dict[str, int] = {}

        def show(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total)
            if bar.disable and stages.setdefault(stage, done) == done:
                console.print(f"{done / total:4.0%} {stage}")

        yield show


def tuning_view(tuning: Tuning) -> Group:
    author = resampled_means(tuning.author)
    means = {name: resampled_means(rows) for name, rows in tuning.measures.items()}
    distances = {name: distance(resampled, author) for name, resampled in means.items()}

    measures = Table(
        "", "mean deviation", "REP", f"tail (above +{TAIL_FROM:g})", box=None
    )
    for name, resampled in {"the author": author, **means}.items():
        measures.add_row(name, *measure_cells(resampled))
    ranking = Table("", "distance", f"beyond {TUNED}", "perplexity", box=None)
    ranking.add_row("the author", "", "", perplexity_cell(author))
    for name, resampled in distances.items():
        beyond = (
            "" if name == TUNED else with_interval(resampled - distances[TUNED], "+.1f")
        )
        ranking.add_row(
            name, with_interval(resampled, ".1f"), beyond, perplexity_cell(means[name])
        )
    return Group(
        f"\nOn {len(tuning.author)} held-out passages, with 95% intervals:\n",
        measures,
        "",
        ranking,
        "\nThese figures do not judge sense, so read some. The tuned text starts at >>:\n",
        Text.assemble(
            (_printable(tuning.sample_prompt), "dim"),
            " >>",
            _printable(tuning.sample),
            "\n",
        ),
    )


def measure_cells(resampled: Floats) -> list[str]:
    formats = {DEVIATION: "+.2f", REP: ".3f", TAIL: ".1%"}
    return [with_interval(resampled[:, place], spec) for place, spec in formats.items()]


def perplexity_cell(resampled: Floats) -> str:
    return with_interval(np.exp(resampled[:, SURPRISAL]), ".0f")


def _printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)
