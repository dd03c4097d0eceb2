import json
import math

import numpy as np
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from actors.engine_core.structured import matcher as module
from actors.engine_core.structured.matcher import GrammarCursor, GrammarError, Matchers
from actors.grammar_tokens import grammar_tokenizer
from npu.config import hub
from npu.config.spec import read_spec

END_OF_TEXT, IM_END = 0, 2
PADDING = 128


@pytest.fixture(scope="module")
def tokenizer():
    """Like Qwen's: two EOS tokens, and logits that are wider than the vocabulary."""
    spec = read_spec(hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text = replace(spec.text, vocab=spec.text.vocab + PADDING)
    return grammar_tokenizer(replace(spec, text=text, eos_tokens=(IM_END, END_OF_TEXT)))


@pytest.fixture
def follow(tokenizer):
    matchers = Matchers(tokenizer)

    def follow(grammar, output=(), until=math.inf):
        tokens = tokenizer.tokenize_str(output) if isinstance(output, str) else output
        cursor = GrammarCursor(grammar, tokens)
        cursor.build(matchers)
        cursor.catch_up(matchers.consume, until)
        return cursor

    return follow


def allowed(cursor):
    bits = np.unpackbits(np.frombuffer(cursor.mask(), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def test_a_replayed_output_gives_the_mask_that_following_it_gave(follow):
    text = {"type": "string", "maxLength": 12}
    fields = {"a long forced name": text, "größe": {"enum": ["小さい", "big"]}, "last": text}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema({"type": "object", **schema})
    random, cursor = np.random.default_rng(0), follow(grammar)
    while (token := int(random.choice(allowed(cursor)))) not in (IM_END, END_OF_TEXT):
        cursor.output.append(token)
        assert cursor.mask() is None
        cursor.catch_up(LLMatcher.consume_token, math.inf)
        assert cursor.mask() == follow(grammar, cursor.output).mask()
    assert len(cursor.output) > len(json.dumps(list(fields)).split())


def test_a_long_replay_is_cut_into_turns(follow):
    cursor = follow("start: /[a-z ]+/", "one two three", until=0)
    assert cursor.mask() is None
    cursor.catch_up(LLMatcher.consume_token, math.inf)
    assert cursor.mask() == follow("start: /[a-z ]+/", "one two three").mask()


def test_a_complete_grammar_allows_every_eos_token_and_nothing_else(follow):
    assert allowed(follow('start: "yes"', "yes")) == [END_OF_TEXT, IM_END]


def test_ids_that_only_pad_the_logits_are_never_allowed(follow, tokenizer):
    cursor = follow("start: /(?s:.*)/")
    assert len(cursor.mask()) * 8 >= tokenizer.vocab_size
    assert max(allowed(cursor)) < tokenizer.vocab_size - PADDING


def test_an_eos_token_that_a_grammar_spells_out_is_allowed_only_at_its_end(follow):
    assert allowed(follow('start: "a" <|im_end|>', "a")) == [IM_END]
    assert IM_END not in allowed(follow('start: "a" (<|im_end|> | "b") "c"', "a"))


@pytest.mark.parametrize(
    ("grammar", "output", "words"),
    [
        ("start: missing", "", "missing"),
        ('start: "a"', "b", "doesn't satisfy the grammar"),
        ('start: "a" <|im_end|> "b"', "a", "no token can continue"),
        (r'start: "a" /[^\s\S]/', "a", "NoExtension"),
    ],
)
def test_a_grammar_that_cannot_go_on_is_an_error_and_never_an_end(follow, grammar, output, words):
    with pytest.raises(GrammarError, match=words):
        follow(grammar, output)


def test_a_mask_that_takes_too_much_cpu_time_is_an_error(follow, monkeypatch):
    monkeypatch.setattr(module, "MAX_MASK_CPU_S", -1)
    with pytest.raises(GrammarError, match="CPU time"):
        follow('start: "a"')


def test_a_grammar_is_built_once_while_it_stays_among_the_latest(follow, monkeypatch):
    built = []

    def counted(tokenizer, grammar, **options):
        built.append(grammar)
        return LLMatcher(tokenizer, grammar, **options)

    monkeypatch.setattr(module, "LLMatcher", counted)
    monkeypatch.setattr(module, "_CACHED_GRAMMARS", 2)
    for word in "abacab":
        follow(f'start: "{word}"', word)
    assert built == [f'start: "{word}"' for word in "abcb"]
