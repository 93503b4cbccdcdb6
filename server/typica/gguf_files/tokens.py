"""Reads the list of tokens in a GGUF file, and finds those that end a reply."""

from gguf import TokenType

from typica.gguf_files.metadata import Metadata

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Files seldom name all their end tokens, so llama.cpp also knows them by spelling.
_END_PIECES = frozenset(
    [
        *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "</s>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
        *("<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|call|>"),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ]
)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenList:
    """The piece and the type of each token, by id. A file may have none."""

    def __init__(self, metadata: Metadata) -> None:
        self.settings = metadata.section("tokenizer.ggml")
        self.model = self.settings.text("model", "none")
        self.pieces = self.settings.texts("tokens", [])
        self.types: list[int] = [TokenType.NORMAL] * len(self.pieces)
        if "token_type" in self.settings:
            self.types = self.settings.numbers("token_type", len(self.pieces))

    @property
    def is_sentencepiece(self) -> bool:
        return self.model == "llama"

    def id_of(self, role: str) -> int | None:
        """Returns the token that has a role, such as `bos`, if any has."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.is_sentencepiece else -1
        token = self.settings.integer(f"{role}_token_id", default)
        return token if 0 <= token < len(self.pieces) else None

    def end_ids(self) -> frozenset[int]:
        ends = {
            piece: token
            for token, piece in enumerate(self.pieces)
            if piece in _END_PIECES
        }
        if "</s>" in ends and self.types[ends["</s>"]] != TokenType.CONTROL:
            del ends["</s>"]  # to Gemma and Qwen it is a tag of HTML
        if "<|return|>" in ends and "<|call|>" in ends:
            ends.pop("<|end|>", None)  # in Harmony it closes a message within a reply
        named = [self.id_of(role) for role in _END_ROLES]
        return frozenset(ends.values()) | {one for one in named if one is not None}
