"""Prompts that no server has seen before, so that no prefix cache helps."""

import random
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def add_texts_option(parser):
    parser.add_argument(
        "--texts", type=Path, help="a folder of en_*.txt to take the prompts from"
    )
    return parser


class Prose:
    """Passages of the English files in a folder, or with none, of Python's own help
    pages.
    """

    def __init__(self, model, folder=None):
        files = sorted(Path(folder).glob("en_*.txt")) if folder else []
        text = "\n\n".join(
            [file.read_text("utf-8-sig") for file in files] or topics.values()
        )
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self._ids = self.tokenizer.backend_tokenizer.encode(
            text, add_special_tokens=False
        ).ids
        self._random = random.Random(0)

    def ids(self, length):
        start = self._random.randrange(len(self._ids) - length)
        return self._ids[start : start + length]

    def texts(self, count, length):
        """Each starts with a number of its own, since two passages may start alike."""
        return [
            f"{self._random.randrange(1000):03d} "
            f"{self.tokenizer.decode(self.ids(length - 3))}"
            for _ in range(count)
        ]
