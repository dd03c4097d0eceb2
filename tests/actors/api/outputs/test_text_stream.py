import random

from hypothesis import given, settings
from hypothesis import strategies as st

from actors.api.outputs.text_stream import TextStream


def pieces(model, tokens, stop=(), **options):
    stream = TextStream(model.ours.vocabulary, stop, **options)
    return [*map(stream.push, tokens), stream.finish()], stream.stopped


def spelled(model, letters):
    return [token for letter in letters for token in model.oracle.encode(letter)]


def test_any_tokens_give_the_text_of_transformers(smolvlm):
    rng = random.Random(0)
    size = len(smolvlm.oracle)
    single_bytes, around_the_end = range(300), range(size - 200, size + 200)
    chats = [rng.choices(pool, k=20) for pool in [single_bytes, around_the_end] * 200]
    for tokens in [list(range(size)), *chats]:
        expected = smolvlm.oracle.decode(tokens, skip_special_tokens=True)
        assert "".join(pieces(smolvlm, tokens)[0]) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "😀", "</s>", "<think>"])).map("".join))
def test_sentencepiece_tokens_give_the_text_of_transformers(sentencepiece, words):
    tokens = sentencepiece.oracle.encode(words)
    expected = sentencepiece.oracle.decode(tokens, skip_special_tokens=True)
    assert "".join(pieces(sentencepiece, tokens)[0]) == expected


def test_a_character_of_several_tokens_is_held_back_until_it_is_whole(smollm):
    tokens = smollm.oracle.encode("🦩")
    assert len(tokens) > 1
    assert pieces(smollm, tokens)[0] == [""] * (len(tokens) - 1) + ["🦩", ""]
    assert pieces(smollm, tokens[:-1])[0] == [""] * (len(tokens) - 1) + ["\ufffd"]


def test_only_what_may_begin_a_stop_string_is_held_back(smollm):
    tokens = spelled(smollm, "xENxE")
    assert pieces(smollm, tokens, ["END"]) == (["x", "", "", "ENx", "", "E"], False)


def test_the_stop_string_and_special_tokens_are_kept_if_that_is_asked_for(smollm):
    tokens = [*spelled(smollm, "x"), smollm.oracle.eos_token_id, *spelled(smollm, "ENDy")]
    sent, stopped = pieces(smollm, tokens, ["END"], include_stop=True, skip_special_tokens=False)
    assert ("".join(sent), stopped) == ("x<|im_end|>END", True)


def test_a_stop_string_that_is_complete_too_early_is_text(smollm):
    stream = TextStream(smollm.ours.vocabulary, ["ab"])
    early = [stream.push(token, may_stop=False) for token in spelled(smollm, "abxaba")]
    late = [stream.push(token) for token in spelled(smollm, "bx")]
    assert ("".join(early + late), stream.stopped) == ("abxab", True)


def test_a_continuation_keeps_the_space_that_sentencepiece_drops_at_the_start(sentencepiece):
    tokens = sentencepiece.oracle.encode("a a")
    assert "".join(pieces(sentencepiece, tokens, continues=True)[0]) == " a a"


def test_nothing_comes_out_after_a_stop_string(smollm):
    tokens = spelled(smollm, "xENDy")
    assert pieces(smollm, tokens, ["END"]) == (["x", "", "", "", "", ""], True)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.text("ab 🦩", max_size=20), st.lists(st.text("ab 🦩", min_size=1, max_size=4), max_size=3)
)
def test_the_text_ends_before_the_first_stop_string(smollm, words, stop):
    tokens = smollm.oracle.encode(words)
    expected = words, False
    for count in range(1, len(tokens) + 1):
        so_far = smollm.oracle.decode(tokens[:count])
        if found := [so_far.index(s) for s in stop if s in so_far]:
            expected = so_far[: min(found)], True
            break
    sent, stopped = pieces(smollm, tokens, stop)
    assert ("".join(sent), stopped) == expected
