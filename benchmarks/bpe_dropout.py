"""The speed and the effect of BPE-dropout, beside `tokenizers` and subword-nmt.

pip install subword-nmt
python benchmarks/bpe_dropout.py FOLDER_OF_TXT_FILES
"""

import argparse
import io
import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from subword_nmt.apply_bpe import BPE
from tokenizers import Tokenizer

from typica import BPEDropout

P = 0.1
REPEATS = 5
Encoder = Callable[[str], list]


def library_dropout(tokenizer: Tokenizer) -> Encoder:
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.model.dropout = P
    return lambda text: copy.encode(text).ids


def subword_nmt(tokenizer: Tokenizer, texts: list[str]) -> Encoder:
    """subword-nmt with the same merges.

    It is handed the same words too, split before its clock starts.
    """
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    bpe = BPE(io.StringIO("#version: 0.1\n" + "\n".join(map(" ".join, merges))))
    words = {
        text: [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
        for text in texts
    }
    return lambda text: bpe.segment_tokens(words[text], dropout=P)


def milliseconds(encode: Encoder, texts: list[str], repeats: int = REPEATS) -> float:
    """The quickest of several passes over the texts."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for text in texts:
            encode(text)
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def compare(tokenizer: Tokenizer, dropout: BPEDropout, files: dict[str, str]) -> None:
    lines = [line for text in files.values() for line in text.splitlines() if line]
    workloads = {name: [text] for name, text in files.items()}
    workloads |= {"all files": list(files.values()), "all files, line by line": lines}
    encoders = {
        "Typica": partial(dropout.encode, p=P, seed=0),
        "tokenizers": library_dropout(tokenizer),
        "subword-nmt": subword_nmt(tokenizer, [*files.values(), *lines]),
    }
    print(f"Time at p = {P}, and length beside the ordinary encoding")
    print(f"{'':36}" + "".join(f"{name:>20}" for name in encoders))
    for name, texts in workloads.items():
        ordinary = sum(len(tokenizer.encode(text)) for text in texts)
        row = f"{name:36}"
        for encode in encoders.values():
            growth = sum(len(encode(text)) for text in texts) / ordinary
            row += f"{milliseconds(encode, texts):10.1f} ms {growth:6.3f}"
        print(row)


def time_long_words(dropout: BPEDropout, text: str) -> None:
    letters = re.sub("[^A-Za-z]", "", text)
    sizes = [250_000, 500_000, 1_000_000]
    print("\nOne word with no spaces")
    print(f"{'p':8}" + "".join(f"{size // 1000:9} KB" for size in sizes))
    for p in (P, 0.999):
        words = [(letters * (size // len(letters) + 1))[:size] for size in sizes]
        times = [
            milliseconds(partial(dropout.encode, p=p, seed=0), [word], repeats=2)
            for word in words
        ]
        print(f"{p:<8}" + "".join(f"{time:9.0f} ms" for time in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the .txt files to encode")
    parser.add_argument(
        "--model",
        default="openai-community/gpt2",
        help="one with a byte-level tokenizer",
    )
    arguments = parser.parse_args()
    files = {
        file.stem: file.read_text("utf-8-sig")
        for file in sorted(arguments.folder.glob("*.txt"))
    }
    if not files:
        parser.error(f"{arguments.folder} holds no .txt file")

    tokenizer = Tokenizer.from_pretrained(arguments.model)
    dropout = BPEDropout(tokenizer)
    compare(tokenizer, dropout, files)
    time_long_words(dropout, "".join(files.values()))


if __name__ == "__main__":
    main()
