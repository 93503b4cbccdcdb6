"""No grammar, and no accident of the trial process, harms another grammar."""

import shutil
import subprocess
import sys

import psutil
import pytest

from tests.grammars.matching import END, TOKENIZER
from typica.errors import FailureKind, RequestFailed
from typica.grammars import ReplyGrammarBuilder, json_rules, regex_rules
from typica.grammars import compiler as grammar_compiler
from typica.grammars.compiler import GrammarCompiler


def source_of(rules):
    grammar = ReplyGrammarBuilder({})
    grammar.allow(rules)
    return grammar.source()


OBJECT = source_of(json_rules({"type": "object"}))
WORD = source_of(regex_rules("[a-z]+"))
SLOW = [source_of(regex_rules(f"{letter}?" * 20_000)) for letter in "abcd"]


@pytest.fixture
def compiler():
    return GrammarCompiler(TOKENIZER.backend_tokenizer, 259, frozenset([END]))


def test_cached_and_quick_grammars_pass_slow_ones(compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "_QUICK_SECONDS", 0.02)
    cached = compiler.compile(OBJECT)
    compiler._resources.slow_trial.run(OBJECT, 1)
    slow_process = psutil.Process(compiler._resources.slow_trial._process.pid)
    slow_process.suspend()  # so that the slow grammars take as long as this test needs
    try:
        slow = [compiler.submit(source) for source in SLOW]
        assert compiler.submit(OBJECT).result(timeout=0) is cached
        assert compiler.submit(WORD).result(timeout=10).failure is None
        assert all(future.cancel() for future in slow[1:])  # none has its answer yet
    finally:
        slow_process.resume()
    with pytest.raises(RequestFailed, match="too complex"):
        slow[0].result()


def test_a_grammar_that_outlasts_the_quick_trial_gets_the_full_time(
    compiler, monkeypatch
):
    monkeypatch.setattr(grammar_compiler, "_QUICK_SECONDS", 1e-6)
    numbers = "|".join(map(str, range(10_000)))
    assert compiler.compile(source_of(regex_rules(numbers))).failure is None
    assert compiler._resources.slow_trial._process is not None


def test_a_failure_that_llguidance_finds_names_the_tool(compiler):
    grammar = ReplyGrammarBuilder({})
    bad = {"properties": {"a": {"type": "string", "minLength": "x"}}}
    grammar.allow_tool_calls(
        {"good": {"type": "object"}, "bad": bad}, several=False, allow_text=False
    )
    with pytest.raises(RequestFailed, match=r"`bad`.*minLength"):
        compiler.compile(grammar.source())


def test_a_trial_process_killed_while_idle_is_replaced(compiler):
    compiler.compile(OBJECT)
    process = compiler._resources.quick_trial._process
    process.kill()
    process.wait()
    assert compiler.compile(WORD).failure is None


@pytest.mark.parametrize("executable", ["/no/such/python", shutil.which("false")])
def test_a_trial_process_that_cannot_start_fails_only_that_request(
    compiler, monkeypatch, executable
):
    with (
        monkeypatch.context() as patch,
        pytest.raises(RequestFailed, match="cannot run") as refusal,
    ):
        patch.setattr(sys, "executable", executable)
        compiler.compile(WORD)
    assert refusal.value.kind is FailureKind.UNAVAILABLE
    assert compiler.compile(WORD).failure is None


def modules_imported_by(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, input="", capture_output=True, text=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_the_trial_process_imports_only_what_it_needs(compiler):
    compiler.compile(WORD)
    _, *arguments = compiler._resources.quick_trial._process.args
    modules = modules_imported_by(arguments)
    ours = {name for name in modules if name.partition(".")[0] == "typica"}
    assert ours == {"typica", "typica.errors"}
    assert modules.isdisjoint(["numpy", "torch"])


def test_writing_grammars_does_not_import_torch():
    modules = modules_imported_by(["-c", "import typica.grammars"])
    assert "typica.grammars.rules" in modules
    assert "torch" not in modules


def test_an_unexpected_error_is_the_requests_own(compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "new_matcher", lambda trie, source: 1 / 0)
    with pytest.raises(RequestFailed, match="division by zero") as refusal:
        compiler.compile(WORD)
    assert refusal.value.kind is FailureKind.MODEL_ERROR


def allows(grammar, token):
    mask = grammar.mask()
    return bool(mask[token // 32] >> (token % 32) & 1)


def takes(grammar, text):
    for token in TOKENIZER.encode(text, add_special_tokens=False):
        if not allows(grammar, token):
            return False
        grammar.accept(token)
    return True


def test_a_call_repeats_no_key_of_a_dictionary(compiler):
    source = ReplyGrammarBuilder({})
    schema = {"type": "object", "additionalProperties": True}
    source.allow_tool_calls({"f": schema}, several=True, allow_text=False)
    compiled = compiler.compile(source.source())

    def calls(*arguments):
        return "\n".join(
            f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
            for text in arguments
        )

    distinct = (
        r'{"a": "a", "ab": {"a": ["a", "a", {"a": 1}, {"a": 1}]}, '
        r'"a\"": "\\", "name": "\"a\": "}'
    )
    assert takes(*compiled.copies(1), calls(distinct, distinct))
    for repeated in [
        '{"a": 1, "a": 2}',
        '{"a": {"b": []},"a": 2}',
        '{"x": [{"": 1, "": 1}]}',
    ]:
        assert not takes(*compiled.copies(1), calls(repeated))

    (grammar,) = compiled.copies(1)
    assert takes(grammar, '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 1')
    grammar.roll_back(len('"b": 1'))
    assert takes(grammar, '"b": 1, "a') and not takes(grammar, '"')
