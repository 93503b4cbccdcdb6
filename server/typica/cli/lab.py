"""Defines `typica analyze` and `typica tune`, which measure the surprisal of prose.

Both work through a running server.
"""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from typica.errors import TypicaError
from typica.files import read_text

DEFAULT_URL = "http://127.0.0.1:8000"

Files = Annotated[list[Path], typer.Argument(help="UTF-8 prose.", metavar="FILE...")]
Url = Annotated[str, typer.Option(help="The address of a running `typica serve`.")]
ApiKey = Annotated[
    str,
    typer.Option(envvar="TYPICA_API_KEY", help="The server's key.", show_default=False),
]
Verbatim = Annotated[
    bool,
    typer.Option(
        "--verbatim",
        help="Keep line breaks and spacing as they are, as for verse or code.",
    ),
]
AsJson = Annotated[
    bool,
    typer.Option(
        "--json", help="Print a line of JSON for each file, with every token."
    ),
]
Budget = Annotated[
    int,
    typer.Option(
        min=3000, max=5_000_000, help="The most tokens to generate. Time goes with it."
    ),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**32, help="Picks the passages and the draws.")
]
PresetName = Annotated[str, typer.Option(help="The preset's name.")]


def analyze(
    files: Files,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = "",
    verbatim: Verbatim = False,
    as_json: AsJson = False,
) -> None:
    """Show how surprising and how repetitive a text is to the served model."""
    from rich.console import Console

    from typica.lab.client import connect
    from typica.lab.display import summary_view
    from typica.lab.summary import summarise

    texts = _read_texts(files, verbatim)
    console = Console(highlight=False)
    with connect(url, api_key) as client:
        model = client.model()
        for file, text in zip(files, texts, strict=True):
            try:
                with Console(stderr=True).status("Scoring"):
                    tokens = client.analyze(text)
            except TypicaError as error:
                raise TypicaError(f"{file}: {error}") from None
            summary = summarise(
                [token["token"] for token in tokens],
                [token["surprisal"] for token in tokens],
                [token["deviation"] for token in tokens],
            )
            if as_json:
                report = {
                    "file": str(file),
                    "model": model,
                    "summary": summary.model_dump(),
                    "tokens": tokens,
                }
                print(json.dumps(report), flush=True)
            else:
                title = f"{file}, read by {model}"
                console.print(summary_view(title, summary, console.options.ascii_only))


def tune(
    files: Files,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = "",
    verbatim: Verbatim = False,
    budget: Budget = 200_000,
    seed: Seed = 0,
    name: PresetName = "tuned",
) -> None:
    """Find the τ, σ, λ and δ that write most like these files, and print them as a
    preset for --presets."""
    from rich.console import Console

    from typica.lab import tuning
    from typica.lab.client import connect
    from typica.lab.display import progress_display, tuning_view

    _check_preset_name(name)
    texts = _read_texts(files, verbatim)
    console = Console(stderr=True, highlight=False)
    with connect(url, api_key) as client, progress_display(console) as on_progress:
        model = client.model()
        result = tuning.tune(client, texts, budget, seed, on_progress)
    console.print(tuning_view(result))
    # The file that this is appended to may lack its last newline.
    print()
    print(f"[{name}]  # for {json.dumps(model)}")
    for field, value in result.sampling.items():
        print(f"{field} = {value}")


def _check_preset_name(name: str) -> None:
    # TOML takes only these characters in a name with no quotes.
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise TypicaError(
            "--name may hold only ASCII letters, digits, dashes and underscores."
        )
    # A second table of the same name would make the whole file invalid.
    if name in _presets_in_output():
        raise TypicaError(
            f"The file that takes the output already has [{name}]: "
            "choose another --name."
        )


def _presets_in_output() -> set[str]:
    """Returns the names of the presets in the file that standard output goes to."""
    output = Path("/dev/stdout")
    if not output.is_file():
        return set()
    try:
        return set(tomllib.loads(read_text(output)))
    except (TypicaError, tomllib.TOMLDecodeError):
        # It is not a file of presets, or it cannot be read back.
        return set()


def _read_texts(files: list[Path], verbatim: bool) -> list[str]:
    from typica.lab.prose import read_prose

    documents = [read_prose(file, verbatim) for file in files]
    for file, prose in zip(files, documents, strict=True):
        if prose.joined_lines:
            notice = (
                f"{file}: joined {prose.joined_lines:,} wrapped lines; "
                "--verbatim keeps them."
            )
            typer.echo(notice, err=True)
    return [prose.text for prose in documents]
