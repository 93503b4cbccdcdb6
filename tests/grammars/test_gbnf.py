"""A GBNF grammar allows exactly the texts that it allows in llama.cpp."""

import random
import time

import pytest

from tests.grammars.matching import END, TRIE, accepts, matcher_of
from typica.errors import RequestError
from typica.grammars import choice_rules, lark_or_gbnf_rules
from typica.grammars.gbnf import automaton
from typica.grammars.gbnf.lexemes import parser_nodes
from typica.grammars.gbnf.nodes import Characters, Repeat, walk
from typica.grammars.gbnf.parser import parse
from typica.grammars.gbnf.simplify import simplify

JSON = r"""
root   ::= value
value  ::= (object | array | string | number | "true" | "null") ws
object ::= "{" ws (string ws ":" ws value ("," ws string ws ":" ws value)*)? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\nt] | "u" [0-9a-f]{4}))* "\""
number ::= "-"? [0-9]+ ("." [0-9]+)?
ws     ::= ([ \t\n] ws)?
"""
NESTED = '\nnested ::= "(" nested ")" | "x"'

CASES = [
    (r'root ::= "d\u00e9cembre"', ["décembre"], ["d\ue9cembre"]),
    (r"root ::= [\u0410-\u044F]+", ["Да"], ["ё", "Da"]),
    (
        r'root ::= "\x41\xe9\U0001F99C\x7f\x00/\[\]\\\"\t"',
        ['Aé🦜\x7f\0/[]\\"\t'],
        ["A"],
    ),
    ('root ::= text "."\ntext ::= [^\\n]+', ["a.", "a.b."], [".", "a.b"]),
    (
        'root ::= text "." nested\ntext ::= [^\\n]+' + NESTED,
        ["a.x", "a.x.(x)"],
        ["a.(x"],
    ),
    ('root ::= word nested\nword ::= "a" | "a(y"' + NESTED, ["a(x)", "a(yx"], ["a(y)"]),
    ('root ::= [а-я]+ tail\ntail ::= "ё" tail "!" | "ё"', ["даё", "яёё!"], ["да"]),
    ('root ::= "a"\n  | "b" # or\n\n  # else\n  | "c"', ["a", "b", "c"], ["", "ab"]),
    ('root ::=\r\n "a" |\r\n "b" x\r\nx ::= | "c"\r\n', ["a", "b", "bc"], ["c"]),
    (r"root ::= [a-c\-]", ["b", "-"], ["\\", "d"]),
    (
        r"root ::= [a\-c] [+-] [-a] [a^&&~~[]",
        ["-+-^", "c-a&", "a--[", "a--~"],
        ["b+-^"],
    ),
    ("root ::= [^a-cb-e] .", ["f\n", "🦜é"], ["d.", "f"]),
    ('root ::= start "!"\nstart ::= "a"', ["a!"], ["a"]),
    ('start ::= "a"\nroot ::= start "\nstart: b"', ["a\nstart: b"], ["a"]),
    (
        "root ::= Item item a-b a_b\n"
        'Item ::= "I"\nitem ::= "i"\na-b ::= "-"\na_b ::= "_"',
        ["Ii-_"],
        ["ii--"],
    ),
    ('root ::= [èé] | other\nother ::= [èé] | "è"', ["è", "é"], ["e"]),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    (
        'root ::= "ab"{2} "c"{0} "d"{ 1, } "e"{0,2}+? "#"',
        ["ababd#", "ababddeee#"],
        ["abbd#", "ababcd#"],
    ),
    (
        'root ::= "a" | "b" endless | "c" [z-a]\nendless ::= "b" endless',
        ["a"],
        ["b", "c"],
    ),
    ('root ::= root "a" | ""', ["", "aaa"], ["b"]),
    ('root ::= "a" root | "b"', ["a" * 3000 + "b"], ["a"]),
    (JSON, ['{"a": [1.5 , "\\u00e9é"] , "b":{}  }  '], ['{"a": [1.]}', '{"a"}']),
    ('?start: "a" item\n?item: "b" | "c"', ["ab"], ["a"]),
    ('// GBNF would have ::= here\n!start : "::="', ["::="], [""]),
]


@pytest.mark.parametrize(
    ("source", "sentences", "others"), CASES, ids=range(len(CASES))
)
def test_a_grammar_is_read_as_written(source, sentences, others):
    matcher = matcher_of(lark_or_gbnf_rules(source))
    assert [text for text in sentences + others if accepts(matcher, text)] == sentences


def test_a_choice_may_hold_any_character():
    assert accepts(matcher_of(choice_rules(["a\x7f\0\u2028"])), "a\x7f\0\u2028")


def test_whole_tokens():
    matcher = matcher_of(lark_or_gbnf_rules('root ::= <[258]> !</think>* </think> "a"'))
    tokens = [258, *TRIE.tokenize_str("hm"), 257, *TRIE.tokenize_str("a"), END]
    assert matcher.validate_tokens(tokens) == len(tokens)
    assert matcher.validate_tokens([*tokens[:3], END]) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "a"\nb ::= missing', "`missing` is not defined .line 2"),
        ('item ::= "a"', "no rule named `root`"),
        ('root ::= "a" root', "no text matches"),
        (r'root ::= "\d"', "escape"),
        (r'root ::= "\u12"', "escape"),
        ('root ::= "a', "not closed"),
        ('root ::= "a"\n "b"', "expected a rule's name"),
        ('root ::= "a"{3,2}', "below its minimum"),
        ("root ::= !<[5]>", "negated token"),
        ("root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000, "nest over"),
        ('root ::= "a"' + "?" * 50_000, "nest over"),
        ('root ::= "a"{0,' + "9" * 5000 + "}", "repetition count"),
        ('root ::= (("a"{1000}){1000}){1000}', "repetition count"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_grammar_is_refused_at_once_with_the_cause(source, message):
    began = time.process_time()
    with pytest.raises(RequestError, match=message):
        lark_or_gbnf_rules(source)
    assert time.process_time() - began < 0.5


@pytest.mark.parametrize("innermost", ['"b"', '"b" root', 'root "b"'])
def test_nesting_up_to_the_limit(innermost):
    matcher = matcher_of(
        lark_or_gbnf_rules("root ::= " + '("a" ' * 95 + innermost + ")?" * 95)
    )
    assert accepts(matcher, "a" * 95 + "b") and not accepts(matcher, "a" * 94 + "b")


def test_thousands_of_words_in_a_recursive_grammar():
    words = " | ".join(f'"w{number}"' for number in range(3000))
    matcher = matcher_of(lark_or_gbnf_rules(f'root ::= "(" root ")" | {words}'))
    assert accepts(matcher, "((w2999))") and not accepts(matcher, "(w3000)")


@pytest.mark.parametrize(
    "source",
    [
        JSON,
        'root ::= text "."\ntext ::= [^\\n]+',
        'root ::= text "." "\\n" nested\ntext ::= [^\\n] text?' + NESTED,
    ],
    ids=["string", "text", "text before recursion"],
)
def test_free_text_is_left_to_the_lexer(source):
    """A mask is a hundred times slower if the parser must read each character."""
    rules = simplify(parse(source))
    loops = [
        node
        for body in rules.values()
        for node in walk(body)
        if isinstance(node, Repeat) and holds_free_text(node)
    ]
    assert loops and parser_nodes(rules).isdisjoint(loops)


def holds_free_text(loop):
    return any(
        isinstance(node, Characters) and node.ranges[-1][1] > 0xFFFF
        for node in walk(loop)
    )


# Random grammars, as nested tuples. Two of the letters share their first byte.
LETTERS = "abéè"
NAMES = ["root", "start", "Item", "item"]


def random_node(chance, depth):
    kind = chance.choice(
        ["text", "text", "class", "rule"] + ["all", "all", "any", "repeat"] * depth
    )
    if kind == "text":
        return kind, "".join(chance.choices(LETTERS, k=chance.randrange(4)))
    if kind == "class":
        return (
            kind,
            chance.choice(["", "^"]),
            chance.sample(LETTERS, chance.randint(1, 3)),
        )
    if kind == "rule":
        return kind, chance.choice(NAMES)
    if kind == "repeat":
        counts = chance.choice(
            [(0, None), (1, None), (0, 1), (2, 2), (1, 3), (2, None), (0, 0)]
        )
        return kind, random_node(chance, depth - 1), *counts
    return kind, [random_node(chance, depth - 1) for _ in range(chance.randint(2, 3))]


def spelled(node):
    match node:
        case "text", text:
            return '"' + text.replace("é", r"\u00e9") + '"'
        case "class", negation, letters:
            return f"[{negation}{''.join(letters)}]".replace("è", r"\xe8")
        case "rule", name:
            return name
        case "repeat", item, least, most:
            return f"{spelled(item)}{{{least},{'' if most is None else most}}}"
        case kind, items:
            return (
                "(" + (" " if kind == "all" else " | ").join(map(spelled, items)) + ")"
            )


def generated(node, rules, chance, depth=0):
    """Often a sentence. Past some depth it gives up on a rule."""
    match node:
        case "text", text:
            return text
        case "class", negation, letters:
            return chance.choice(
                [letter for letter in LETTERS if (letter in letters) != bool(negation)]
            )
        case "rule", name:
            return generated(rules[name], rules, chance, depth + 1) if depth < 3 else ""
        case "repeat", item, least, most:
            items = [item] * chance.randint(least, least + 2 if most is None else most)
        case "any", items:
            items = [chance.choice(items)]
        case "all", items:
            pass
    return "".join(generated(item, rules, chance, depth) for item in items)


def mutated(text, chance):
    at = chance.randint(0, len(text))
    return text[:at] + chance.choice(["", *LETTERS]) + text[at + chance.randrange(2) :]


def is_sentence(rules, text):
    """Finds where each rule can end from each offset, until nothing more is found."""
    known = {("root", 0): set()}

    def ends(node, starts):
        match node:
            case "text", literal:
                return {
                    at + len(literal) for at in starts if text.startswith(literal, at)
                }
            case "class", negation, letters:
                return {
                    at + 1
                    for at in starts
                    if at < len(text) and (text[at] in letters) != bool(negation)
                }
            case "rule", name:
                return {
                    end for at in starts for end in known.setdefault((name, at), set())
                }
            case "any", items:
                return {end for item in items for end in ends(item, starts)}
            case "all", items:
                for item in items:
                    starts = ends(item, starts)
                return starts
            case "repeat", item, least, most:
                reached = newest = ends(("all", [item] * least), starts)
                for _ in range(len(text) if most is None else most - least):
                    newest = newest and ends(item, newest) - reached
                    reached = reached | newest
                return reached

    before = None
    while known != before:
        before = dict(known)
        for name, at in before:
            known[name, at] = ends(rules[name], {at})
    return len(text) in known["root", 0]


@pytest.mark.parametrize(
    ("seeds", "work"), [(range(400), automaton._MAX_WORK), (range(400, 480), 0)]
)
def test_random_grammars_agree_with_a_plain_matcher(seeds, work, monkeypatch):
    # With no work allowed, every grammar is treated as too large to search.
    monkeypatch.setattr(automaton, "_MAX_WORK", work)
    verdicts = []
    for seed in seeds:
        chance = random.Random(seed)
        rules = {name: random_node(chance, chance.randint(1, 3)) for name in NAMES}
        source = "\n".join(
            f"{name} ::= {spelled(body)}" for name, body in rules.items()
        )
        texts = {generated(rules["root"], rules, chance)[:10] for _ in range(10)}
        texts |= {mutated(text, chance) for text in sorted(texts)}
        try:
            matcher = matcher_of(lark_or_gbnf_rules(source))
        except RequestError as error:
            assert "no text matches" in str(error)
            assert not any(is_sentence(rules, text) for text in texts), source
            continue
        for text in texts:
            verdicts.append(accepts(matcher, text))
            assert verdicts[-1] == is_sentence(rules, text), (source, text)
    assert min(verdicts.count(True), verdicts.count(False)) > 2 * len(seeds)
