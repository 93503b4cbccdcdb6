"""Writes one choice of a reply to /v1/chat/completions."""

import secrets
from typing import Any

from typica.api.output.choices import ChoiceWriter
from typica.api.output.deltas import Delta
from typica.engine.messages import Finished, Token
from typica.sampling.logprobs import Score
from typica.text.parsing import ReplyParser, ReplyPart
from typica.text.vocabulary import Vocabulary


class ChatWriter(ChoiceWriter):
    """Writes the parsed thinking, content and tool calls as deltas of a message."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    bytes_per_logprob = 448

    def __init__(
        self, parser: ReplyParser, vocabulary: Vocabulary, *, with_logprobs: bool
    ) -> None:
        self._parser = parser
        self._vocabulary = vocabulary
        self._with_logprobs = with_logprobs
        self._call_count = 0

    def opening(self, prompt_scores: list[Score]) -> Delta:
        return {"delta": {"role": "assistant", "content": ""}}

    def token(self, event: Token) -> Delta:
        parts = self._parser.feed(event.text)
        delta = {"delta": self._message(parts)}
        if self._with_logprobs and event.score:
            delta["logprobs"] = self._logprobs(event.id, event.score)
        return delta

    def closing(self, event: Finished) -> Delta:
        message = self._message(self._parser.finish())
        if self._call_count and event.reason == "stop":
            return {"delta": message, "finish_reason": "tool_calls"}
        return {"delta": message, "finish_reason": event.reason}

    def whole(self, total: Delta) -> Delta:
        message = total.pop("delta")
        calls = _join_calls(message.pop("tool_calls", []))
        if calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = calls
        message["refusal"] = None
        return total | {"message": message}

    def _message(self, parts: list[ReplyPart]) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for kind, text in parts:
            if kind in ("content", "reasoning_content"):
                message[kind] = message.get(kind, "") + text
                continue
            calls = message.setdefault("tool_calls", [])
            if kind == "call":
                calls.append(self._start_call(name=text))
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                # These arguments continue a call that an earlier delta started.
                index = self._call_count - 1
                calls.append({"index": index, "function": {"arguments": text}})
        return message

    def _start_call(self, name: str) -> dict[str, Any]:
        index = self._call_count
        self._call_count += 1
        return {
            "index": index,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }

    def _logprobs(self, token: int, score: Score) -> dict[str, Any]:
        entry = self._logprob_entry(token, score.logprob)
        entry["top_logprobs"] = [
            self._logprob_entry(alternative, logprob)
            for alternative, logprob in score.alternatives
        ]
        return {"content": [entry], "refusal": None}

    def _logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._vocabulary.text_of(token),
            "logprob": logprob,
            "bytes": list(self._vocabulary.bytes_of(token)),
        }


def _join_calls(pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the streamed pieces of tool calls into whole calls."""
    calls: list[dict[str, Any]] = []
    for piece in pieces:
        index = piece.pop("index")
        if index == len(calls):
            calls.append(piece)
        else:
            calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
    return calls
