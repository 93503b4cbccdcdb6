"""The tables and the figure of docs/parameters.md: what τ, σ, λ and δ do.

python -m benchmarks.parameters --texts FOLDER
python -m benchmarks.parameters --figure docs/images/band.svg
"""

import argparse
from contextlib import contextmanager
from pathlib import Path

from benchmarks.servers import typica
from typica.lab.client import connect
from typica.lab.display import measure_cells, perplexity_cell
from typica.lab.objective import REP, format_with_interval, measure, resampled_means
from typica.lab.passages import continue_passages, score_excerpts, shuffled_excerpts
from typica.lab.prose import read_prose

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = "τ 0.35"
SETTINGS = {
    "no filter": {},
    "top-p 0.35": {"top_p": 0.35},
    "top-p 0.9": {"top_p": 0.9},
    "min-p 0.1": {"min_p": 0.1},
    "τ 0.9": {"typical_p": 0.9},
    PLAIN: {"typical_p": 0.35},
    "τ 0.35, σ 0.5": {"typical_p": 0.35, "typical_p_sigma": 0.5},
    "τ 0.35, σ 1": {"typical_p": 0.35, "typical_p_sigma": 1},
    "τ 0.35, λ 1.5": {"typical_p": 0.35, "typical_p_lambda": 1.5},
    "τ 0.35, λ 2": {"typical_p": 0.35, "typical_p_lambda": 2},
    "τ 0.35, δ 0.2": {"typical_p": 0.35, "typical_p_delta": 0.2},
    "τ 0.35, δ 0.5": {"typical_p": 0.35, "typical_p_delta": 0.5},
}

FIGURE_PROMPT = "She opened the door and saw a"
FIGURE_ROWS = {
    PLAIN: "the tokens nearest to 0",
    "τ 0.35, σ 1": "adds rarer tokens, out to σ·D",
    "τ 0.35, λ 2": "trades likely tokens for rare",
    "τ 0.35, δ 0.5": "moves the centre",
}
LEAST, MOST = -4, 8  # the deviations on the figure's axis
WIDTH = 760
LEFT = 250
TOP = 50
ROW_HEIGHT = 90
INK, KEPT = "#747d88", "#2f81f7"  # mid-tones, which read on white and on black


@contextmanager
def client_of(model):
    with (
        typica(model, "--kv-cache-gb", "2") as server,
        connect(f"127.0.0.1:{server.port}") as client,
    ):
        yield client


def print_table(client, texts, count):
    passages = score_excerpts(
        client, shuffled_excerpts(client, texts, seed=0)[:count], seed=0
    )
    written = continue_passages(client, passages, [*SETTINGS.values()])
    means = {
        "the authors": resampled_means(measure(passage.author for passage in passages))
    }
    for name, continuations in zip(SETTINGS, written, strict=True):
        means[name] = resampled_means(measure(each.tokens for each in continuations))

    print(f"\n{client.model()}, {len(passages)} passages\n")
    print(
        "| text | mean deviation | REP | tail | perplexity | "
        f"REP less that of {PLAIN} |"
    )
    print("|---|---|---|---|---|---|")
    for name, resampled in means.items():
        change = (
            ""
            if name == PLAIN
            else format_with_interval((resampled - means[PLAIN])[:, REP], "+.3f")
        )
        print(
            "|",
            " | ".join(
                [name, *measure_cells(resampled), perplexity_cell(resampled), change]
            ),
            "|",
        )


def band_figure(client):
    rows = []
    for row, (name, effect) in enumerate(FIGURE_ROWS.items(), 1):
        reply = client.call("/v1/candidates", prompt=FIGURE_PROMPT, **SETTINGS[name])
        rows += band_row(name, effect, reply, floor=TOP + row * ROW_HEIGHT)
    bottom = TOP + len(FIGURE_ROWS) * ROW_HEIGHT
    centred = 'text-anchor="middle"'
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg"'
            f' viewBox="0 0 {WIDTH} {bottom + 56}" width="{WIDTH}"'
            f' font-family="system-ui, sans-serif" font-size="14" fill="{INK}">',
            label(
                10,
                22,
                f"GPT-2’s next token after “{FIGURE_PROMPT}”: probability by deviation",
            ),
            f'<rect x="{WIDTH - 130}" y="10" width="14" height="14" fill="{KEPT}"/>',
            label(WIDTH - 110, 22, "kept"),
            f'<rect x="{WIDTH - 65}" y="10" width="14" height="14" opacity="0.5"/>',
            label(WIDTH - 45, 22, "cut"),
            *rows,
            f'<path d="M{x_of(0)} {TOP}V{bottom}" stroke="{INK}"'
            ' stroke-dasharray="4"/>',
            *(
                label(x_of(d), bottom + 20, f"{d:+}" if d else 0, centred)
                for d in range(LEAST, MOST + 1, 2)
            ),
            label(
                x_of(0) - 10,
                bottom + 44,
                "← likelier than typical",
                'text-anchor="end"',
            ),
            label(x_of(0) + 10, bottom + 44, "rarer than typical →"),
            label(x_of(MOST), bottom + 44, "deviation, in nats", 'text-anchor="end"'),
            "</svg>\n",
        ]
    )


def band_row(name, effect, reply, floor):
    edges, masses, kept_masses = (
        reply["histogram"][key] for key in ("edges", "mass", "kept_mass")
    )
    scale = (ROW_HEIGHT - 14) / max(masses)

    def bars(values):
        return "".join(
            f"M{x_of(low) + 1} {floor}v{-value * scale:.1f}H{x_of(high) - 1}V{floor}z"
            for low, high, value in zip(edges, edges[1:], values, strict=False)
            if value and LEAST <= low < MOST
        )

    return [
        label(10, floor - 50, name, f'font-size="16" font-weight="bold" fill="{KEPT}"'),
        label(10, floor - 30, effect),
        label(
            10,
            floor - 11,
            f"{reply['kept']:,} tokens, {reply['kept_mass']:.0%} of the mass",
        ),
        f'<path d="{bars(masses)}" opacity="0.5"/>',
        f'<path d="{bars(kept_masses)}" fill="{KEPT}"/>',
        f'<path d="M{LEFT} {floor}H{x_of(MOST)}" stroke="{INK}"/>',
    ]


def x_of(deviation):
    return round(LEFT + (WIDTH - LEFT - 20) * (deviation - LEAST) / (MOST - LEAST))


def label(x, y, text, style=""):
    return f'<text x="{x}" y="{y}" {style}>{text}</text>'


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--texts",
        type=Path,
        help="print the tables, from the en_*.txt files in this folder",
    )
    parser.add_argument("--passages", type=int, default=96)
    parser.add_argument(
        "--figure", type=Path, help="draw the figure into this SVG file"
    )
    arguments = parser.parse_args()
    if not (arguments.texts or arguments.figure):
        parser.error("give --texts, --figure or both")

    if arguments.figure:
        with client_of(GPT2) as client:
            arguments.figure.write_text(band_figure(client), "utf-8")
    if arguments.texts:
        texts = [
            read_prose(file).text for file in sorted(arguments.texts.glob("en_*.txt"))
        ]
        if not texts:
            parser.error(f"{arguments.texts} has no en_*.txt")
        for model in (GPT2, SMOL):
            with client_of(model) as client:
                print_table(client, texts, arguments.passages)


if __name__ == "__main__":
    main()
