"""Small BPE tokenizers of every kind, and the text they learn from."""

import json
from functools import cache

from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as splitters

from typica import BPEDropout

ENGLISH = """\
The ferry left before anyone in the village was awake, and by the time the baker \
opened her shutters it was only a mark on the water. She had meant to give the captain \
a letter for her brother. Now it would have to wait another week, behind the jar where \
she kept the small change.
Her brother had gone to the mainland eleven years earlier to study bridges, and had \
stayed to build them. He wrote twice a year. His letters were mostly about the \
weather, the price of steel and the stupidity of committees, but at the end there was \
always a question about the island, as though he had only just remembered it. Was the \
school still open? Had anybody repaired the harbour wall?
"You'll never get him back," the doctor said, counting out 35 pence for a loaf. "They \
don't come back, once they have learned to sleep through the noise of traffic."
She thought that he was probably right. All the same, she had written four pages, and \
on the last of them she had described the new crack in the wall very carefully, with \
measurements, because she knew of nothing else that might persuade an engineer to buy \
a ticket.
"Is it so bad, then?" he asked.
"No. Not yet. But it's 4 metres long, and I can put my hand in it."
"Ah," said the doctor. "Well, I hope he comes."
"""
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
ADDED_TOKEN = "brother"

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# This has enough of all that the patterns disagree on for the merges to show a
# misplaced word boundary.
_ODD_TEXT = "It's 12345 o'clock!\n\n  日本語 café ½ 'S 'ſ\t\t\r\n...\n    x  1 "


def train(pre_tokenizer, vocab_size=700, alphabet=(), **affixes):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **affixes))
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=list(alphabet),
        show_progress=False,
        **affixes,
    )
    tokenizer.train_from_iterator([*ENGLISH.splitlines(), *[_ODD_TEXT] * 3], trainer)
    return tokenizer


def with_model(tokenizer, new_pieces=(), **options):
    definition = json.loads(tokenizer.to_str())
    vocab = definition["model"]["vocab"]
    for piece in new_pieces:
        vocab.setdefault(piece, len(vocab))
    definition["model"].update(options)
    return Tokenizer.from_str(json.dumps(definition))


def byte_level(*steps, missing="", **options):
    # Learning from unsplit text gives merges that only the pre-tokenizer keeps from
    # crossing words.
    alphabet = set(splitters.ByteLevel.alphabet()) - set(missing)
    tokenizer = train(
        splitters.ByteLevel(add_prefix_space=False, use_regex=False), alphabet=alphabet
    )
    last = splitters.ByteLevel(**{"add_prefix_space": False, **options})
    tokenizer.pre_tokenizer = splitters.Sequence([*steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    return with_model(tokenizer, unk_token=None)


def by_pattern(pattern):
    return byte_level(splitters.Split(Regex(pattern), "isolated"), use_regex=False)


def qwen():
    tokenizer = by_pattern(LLAMA3_PATTERN.replace("{1,3}", ""))
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def metaspace(learn_across_spaces=False):
    """Like Llama 2's: a normalizer marks the spaces, and nothing splits the text."""
    tokenizer = train(splitters.Metaspace(split=not learn_across_spaces))
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = with_model(tokenizer, bytes_, byte_fallback=True, fuse_unk=True)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def word_suffix():
    tokenizer = train(splitters.Whitespace(), end_of_word_suffix="</w>")
    tokenizer.decoder = decoders.BPEDecoder()
    return tokenizer


def subword_prefix():
    tokenizer = train(splitters.Whitespace(), continuing_subword_prefix="##")
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return tokenizer


KINDS = {
    "byte_level": byte_level,
    "lone_digits_missing_bytes": lambda: byte_level(
        splitters.Digits(individual_digits=True), missing="Ąñ"
    ),
    "prefix_space": lambda: byte_level(add_prefix_space=True),
    "ignore_merges": lambda: with_model(
        by_pattern(LLAMA3_PATTERN), ["Ġtheferry"], ignore_merges=True
    ),
    "qwen": qwen,
    "metaspace": metaspace,
    "metaspace_across_spaces": lambda: metaspace(learn_across_spaces=True),
    "word_suffix": word_suffix,
    "subword_prefix": subword_prefix,
}


@cache
def build(kind):
    """Returns a tokenizer of this kind, and its dropout.

    The tokenizer has an added token, and puts special tokens around the text.
    """
    tokenizer = KINDS[kind]()
    tokenizer.add_tokens([ADDED_TOKEN])
    around = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=around
    )
    return tokenizer, BPEDropout(tokenizer)


def from_merges(merges):
    pieces = sorted(
        {piece for left, right in merges for piece in (left, right, left + right)}
    )
    return Tokenizer(
        models.BPE({piece: token for token, piece in enumerate(pieces)}, merges)
    )
