"""Turns a SentencePiece vocabulary, which has scores and no merges, into plain BPE."""

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers

from typica.gguf_files.tokens import TokenList

_SPACE = "▁"


def sentencepiece_backend(tokens: TokenList, vocab: dict[str, int]) -> Tokenizer:
    unknown = tokens.id_of("unknown")
    model = models.BPE(
        vocab,
        _merges(tokens, vocab),
        unk_token=None if unknown is None else tokens.pieces[unknown],
        fuse_unk=True,
        byte_fallback=True,
    )
    encoding_steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding_steps = [
        decoders.Replace(_SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if tokens.settings.flag("add_space_prefix", True):
        # As in llama.cpp, the text after each added token gets a space too.
        encoding_steps.insert(0, normalizers.Prepend(_SPACE))
        decoding_steps.append(decoders.Strip(" ", left=1))
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence(encoding_steps)
    backend.decoder = decoders.Sequence(decoding_steps)
    return backend


def _merges(tokens: TokenList, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """Lists each way to join two pieces into a third, the best score first.

    Among equal scores SentencePiece merges at the left, which matters in a run of
    spaces. Preferring the longer left piece has the same effect there.
    """
    scores = tokens.settings.numbers("scores", len(tokens.pieces))
    ranked = []
    for piece, token in vocab.items():
        if tokens.types[token] != TokenType.NORMAL:
            continue
        for cut in range(1, len(piece)):
            if piece[:cut] in vocab and piece[cut:] in vocab:
                ranked.append((scores[token], cut, piece))
    ranked.sort(reverse=True)
    return [(piece[:cut], piece[cut:]) for _, cut, piece in ranked]
