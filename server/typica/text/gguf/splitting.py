"""How each byte-level tokenizer splits a text into words, under llama.cpp's names.

A GGUF file only names its pre-tokenizer. Where llama.cpp approximates a regex for want
of Unicode classes, as it does Tekken's and GPT-4o's, the model's own stands here.
"""

from dataclasses import dataclass

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Sequence, Split

from typica.text.tekken import CAPITALIZED_WORD, LOWER_CASE_WORD, TEKKEN_REGEX

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_LINE_BREAK = r"[\r\n]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4O = "|".join(
    [
        f"{LOWER_CASE_WORD}{_CONTRACTION}?",
        f"{CAPITALIZED_WORD}{_CONTRACTION}?",
        _THREE_DIGITS,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)
_DEEPSEEK_V3 = "|".join(
    [
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ]
)
# DeepSeek lists the letters that have a case, but for those in these ranges.
_DEEPSEEK_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001dfff"
)
_DEEPSEEK_CASED_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + _DEEPSEEK_UNLISTED + "]]+"
_DEEPSEEK_PUNCTUATION = (
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
)
_DEEPSEEK_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"


def _like_gpt4(digits: str, punctuation: str = r" ?[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    word = _WORD_PREFIX + r"\p{L}+"
    return "|".join([_CONTRACTION, word, digits, punctuation, _SPACES])


@dataclass(frozen=True)
class Splitting:
    """Each regex cuts the words that those before it have left."""

    regexes: tuple[str, ...]
    ignores_merges: bool = False  # whether a word in the vocabulary is always one token
    adds_bos: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> PreTokenizer:
        """Uses the library's built-in steps where it can. BPE-dropout knows those."""
        ends_as_gpt2 = self.regexes[-1] == _GPT2
        regexes = self.regexes[:-1] if ends_as_gpt2 else self.regexes
        to_bytes = ByteLevel(add_prefix_space=False, use_regex=ends_as_gpt2)
        return Sequence([*map(_step, regexes), to_bytes])


def _step(regex: str) -> PreTokenizer:
    if regex == _DIGIT:
        return Digits(individual_digits=True)
    return Split(Regex(regex), behavior="isolated")


_NAMES = {
    Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")): ["default"],
    Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")): ["falcon"],
    Splitting((_GPT2,)): [
        *("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling"),
        *("gigachat", "a.x-4.0", "mellum", "exaone4"),
    ],
    Splitting((_DIGIT, _GPT2)): [
        *("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"),
        "minerva-7b",
    ],
    Splitting((_like_gpt4(_THREE_DIGITS),), ignores_merges=True, adds_bos=True): [
        *("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0"),
        "lfm2",
    ],
    Splitting((_like_gpt4(_THREE_DIGITS),)): ["dbrx", "smaug-bpe", "chatglm-bpe"],
    Splitting((_like_gpt4(_DIGIT),)): [
        *("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan", "kormo"),
    ],
    Splitting((_like_gpt4(_DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+"),)): ["seed-coder"],
    Splitting((TEKKEN_REGEX,), ignores_merges=True, adds_bos=True): [
        *("tekken", "pixtral"),
    ],
    Splitting((_GPT4O,)): ["gpt-4o", "llama4", "minimax-m2"],
    Splitting(
        (_LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN_SCRIPTS, _DIGIT)
    ): ["deepseek-coder"],
    Splitting(
        (
            _LINE_BREAK,
            _DEEPSEEK_CASED_LETTERS,
            _DEEPSEEK_PUNCTUATION,
            r"\s+$",
            _DEEPSEEK_ASIAN_SCRIPTS,
            _DIGITS,
        )
    ): ["deepseek-llm"],
    Splitting((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)): [
        *("deepseek-v3", "hunyuan-dense"),
    ],
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names}
"""The splitting for each value of `tokenizer.ggml.pre`."""
