"""`typica analyze` and `typica tune`: the surprisal of prose, measured through a running server."""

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


def analyze(
    files: Files,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = "",
    verbatim: Verbatim = False,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print a line of JSON for each file, with every token."
        ),
    ] = False,
) -> None:
    """Show how surprising and how repetitive a text is to the served model."""
    from rich.console import Console

    from typica.lab.client import connect
    from typica.lab.display import summary_view
    from typica.lab.summary import summarise

    texts, console = _read(files, verbatim), Console(highlight=False)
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
                about = {"file": str(file), "model": model}
                print(
                    json.dumps(
                        about | {"summary": summary.model_dump(), "tokens": tokens}
                    ),
                    flush=True,
                )
            else:
                console.print(
                    summary_view(
                        f"{file}, read by {model}", summary, console.options.ascii_only
                    )
                )


def tune(
    files: Files,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = "",
    verbatim: Verbatim = False,
    budget: Annotated[
        int,
        typer.Option(
            min=3000,
            max=5_000_000,
            help="The most tokens to generate. Time goes with it.",
        ),
    ] = 200_000,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32, help="Picks the passages and the draws.")
    ] = 0,
    name: Annotated[str, typer.Option(help="The preset's name.")] = "tuned",
) -> None:
    """Find the τ, σ, λ and δ that write most like these files, and print them as a preset for --presets."""
    from rich.console import Console

    from typica.lab import tuning
    from typica.lab.client import connect
    from typica.lab.display import progress_on, tuning_view

    if not re.fullmatch(r"[\w-]+", name, re.ASCII):  # what TOML takes with no quotes
        raise TypicaError(
            "--name may hold only ASCII letters, digits, dashes and underscores."
        )
    _require_new_preset(name)
    texts, console = _read(files, verbatim), Console(stderr=True, highlight=False)
    with connect(url, api_key) as client, progress_on(console) as on_progress:
        model = client.model()
        result = tuning.tune(client, texts, budget, seed, on_progress)
    console.print(tuning_view(result))
    print()  # the file that this is appended to may lack its last newline
    print(f"[{name}]  # for {json.dumps(model)}")
    for field, value in result.sampling.items():
        print(f"{field} = {value}")


def _require_new_preset(name: str) -> None:
    """Appended to a file that has the name already, the preset would make the whole file invalid."""
    output = Path("/dev/stdout")
    try:
        presets = tomllib.loads(read_text(output)) if output.is_file() else {}
    except (
        TypicaError,
        tomllib.TOMLDecodeError,
    ):  # it is no file of presets, or cannot be read back
        return
    if name in presets:
        raise TypicaError(
            f"The file that takes the output already has [{name}]: choose another --name."
        )


def _read(files: list[Path], verbatim: bool) -> list[str]:
    from typica.lab.prose import read_prose

    texts = [read_prose(file, verbatim) for file in files]
    for file, prose in zip(files, texts, strict=True):
        if prose.joined_lines:
            typer.echo(
                f"{file}: joined {prose.joined_lines:,} wrapped lines; --verbatim keeps them.",
                err=True,
            )
    return [prose.text for prose in texts]
