"""Splits a streamed reply into thinking, content and tool calls."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*\{')


class Part(NamedTuple):
    """A `call` part starts a tool call, and holds its name. The `arguments` that follow are its own."""

    kind: Literal["reasoning_content", "content", "call", "arguments"]
    text: str


class Thinking(NamedTuple):
    open: str
    close: str
    has_begun: bool = False  # the prompt ends with the opening tag


class ReplyParser(Protocol):
    """What the parts add up to does not depend on how the text is split."""

    def feed(self, text: str) -> list[Part]: ...

    def finish(self) -> list[Part]: ...


class TagParser:
    """Thinking at the start of the reply, and calls in the format of Hermes and Qwen:

    <tool_call>{"name": "look_up", "arguments": {"word": "typical"}}</tool_call>

    It goes a character at a time, so that no split can matter. Whitespace around a tag is dropped.
    """

    def __init__(
        self, thinking: Thinking | None, calls: Literal["none", "first", "anywhere"]
    ) -> None:
        self._thinking, self._calls = thinking, calls
        self._parts: list[Part] = []
        self._held = ""
        self._after_tag = bool(thinking and thinking.has_begun)
        self._depth, self._in_string, self._escaped = 0, False, False
        self._state: Callable[[], None] = (
            self._in_thinking if self._after_tag else self._at_start
        )

    def feed(self, text: str) -> list[Part]:
        if self._state == self._in_plain_content and not self._after_tag:
            return [Part("content", text)] if text else []
        for character in text:
            self._after_tag &= character.isspace()
            if not self._after_tag:
                self._held += character
                self._state()
        return self._take_parts()

    def finish(self) -> list[Part]:
        if self._state == self._in_thinking:
            self._emit("reasoning_content", self._held)
        elif self._state == self._in_call:
            self._end_unusual_call(self._held, "")
        elif self._state != self._after_arguments:
            self._emit("content", self._held)
        return self._take_parts()

    def _at_start(self) -> None:
        opening = self._held.lstrip()
        if self._thinking and self._thinking.open.startswith(opening):
            if opening == self._thinking.open:
                self._enter(self._in_thinking)
        else:
            self._state = self._before_answer
            self._state()

    def _in_thinking(self) -> None:
        assert self._thinking
        if self._pass_until(self._thinking.close, "reasoning_content"):
            self._enter(self._before_answer)

    def _before_answer(self) -> None:
        """A constrained answer is content to its end, whatever tags its strings hold."""
        opening = self._held.lstrip()
        if self._calls == "first" and opening == CALL_OPEN:
            self._enter(self._in_call)
        elif self._calls != "first" or not CALL_OPEN.startswith(opening):
            self._state = (
                self._in_content
                if self._calls == "anywhere"
                else self._in_plain_content
            )
            self._state()

    def _in_plain_content(self) -> None:
        self._emit("content", self._held)
        self._held = ""

    def _in_content(self) -> None:
        if self._pass_until(CALL_OPEN, "content"):
            self._enter(self._in_call)

    def _in_call(self) -> None:
        if self._held.endswith("{") and (head := _CALL_HEAD.fullmatch(self._held)):
            self._parts += [Part("call", head[1]), Part("arguments", "{")]
            self._state, self._held, self._depth = self._in_arguments, "", 1
        elif self._held.endswith(CALL_CLOSE):
            self._end_unusual_call(self._held.removesuffix(CALL_CLOSE), CALL_CLOSE)
            self._enter(self._before_answer)

    def _in_arguments(self) -> None:
        character, self._held = self._held, ""
        self._emit("arguments", character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if self._depth == 0:
                self._state = self._after_arguments

    def _after_arguments(self) -> None:
        if self._held.endswith(CALL_CLOSE):
            self._enter(self._before_answer)

    def _end_unusual_call(self, body: str, closing: str) -> None:
        """Its keys are in another order, or it is no call at all, and then nothing of it is lost."""
        try:
            self._parts += _whole_call(json.loads(body))
        except (ValueError, KeyError, TypeError, RecursionError):
            self._emit("content", CALL_OPEN + body + closing)

    def _pass_until(
        self, tag: str, kind: Literal["reasoning_content", "content"]
    ) -> bool:
        """Emits the held text that cannot belong to `tag`, and says whether the tag is complete."""
        starts = range(max(0, len(self._held) - len(tag)), len(self._held) + 1)
        start = next(start for start in starts if tag.startswith(self._held[start:]))
        is_complete, safe = self._held[start:] == tag, self._held[:start].rstrip()
        self._emit(kind, safe)
        self._held = self._held[len(safe) :]
        return is_complete

    def _enter(self, state: Callable[[], None]) -> None:
        self._state, self._held, self._after_tag = state, "", True

    def _emit(
        self, kind: Literal["reasoning_content", "content", "arguments"], text: str
    ) -> None:
        if self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        if text:
            self._parts.append(Part(kind, text))

    def _take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts


class TemplateParser:
    """For a tokenizer that has a `response_template`: wraps the parser that transformers builds from it."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._unreported = ""  # the text since the last part
        self._is_lost = False

    def feed(self, text: str) -> list[Part]:
        parts = []
        for (
            character
        ) in text:  # so that where it gets lost does not depend on the split
            self._unreported += character
            parts += self._read(partial(self._parser.feed, character))
        return parts

    def finish(self) -> list[Part]:
        return self._read(lambda: self._parser.finalize()[1])

    def _read(self, advance: Callable[[], list[dict[str, Any]]]) -> list[Part]:
        """From a call that is malformed or cut short, the rest of the reply is passed on as content."""
        try:
            parts = (
                []
                if self._is_lost
                else [part for event in advance() for part in _parts_of(event)]
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            self._is_lost = True
        if self._is_lost:
            parts = [Part("content", self._unreported)] if self._unreported else []
        if parts:
            self._unreported = ""
        return parts


def _parts_of(event: dict[str, Any]) -> Iterator[Part]:
    if event["field"] == "tool_calls":
        if event["type"] == "region_close":
            for call in (
                event["value"] if isinstance(event["value"], list) else [event["value"]]
            ):
                yield from _whole_call(call.get("function", call))
    elif event["type"] == "region_chunk":
        yield Part(
            "content" if event["field"] == "content" else "reasoning_content",
            event["text"],
        )


def _whole_call(call: dict[str, Any]) -> list[Part]:
    name, arguments = call["name"], call.get("arguments", {})
    text = (
        arguments
        if isinstance(arguments, str)
        else json.dumps(arguments, ensure_ascii=False)
    )
    return [Part("call", str(name)), Part("arguments", text)]
