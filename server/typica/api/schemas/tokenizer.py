"""The bodies of requests to tokenize and to detokenize."""

from pydantic import Field

from typica.api.schemas.base import RequestBody, SeededBody
from typica.sampling.params import SamplingParams, TokenIds, aliases


class TokenizeBody(SeededBody):
    prompt: str = Field(**aliases("prompt", "text", "content"))
    """The text. Special tokens in it are read as such."""
    add_special_tokens: bool = Field(
        False, **aliases("add_special_tokens", "add_bos_token", "add_special")
    )
    """Start with BOS, if the tokenizer or the chat template does so."""
    bpe_dropout: float = SamplingParams.model_fields["bpe_dropout"]  # type: ignore[assignment]

    def dropout_under(self, preset: SamplingParams | None) -> float:
        """Returns the dropout that applies. A preset's applies only with a seed.

        A client that sends no seed is looking up the ids to ban or to bias.
        """
        if self.bpe_dropout:
            return self.bpe_dropout
        if preset and self.seed is not None:
            return preset.bpe_dropout
        return 0.0


class DetokenizeBody(RequestBody):
    tokens: TokenIds
    """The token ids."""
