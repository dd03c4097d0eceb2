import pytest

from bench import throughput
from bench.baseline import Turn
from bench.load import LoadError
from bench.throughput import INPUT_TOKENS, OUTPUT_TOKENS, Comparison, compare, table


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(throughput, "SETTLE_S", 0)


def side(turns, name, seconds, missing_tokens=0):
    async def run(chats, output_tokens):
        turns.append((name, chats))
        return Turn(seconds, [(INPUT_TOKENS, output_tokens - missing_tokens)] * len(chats))

    return run


async def test_vigil_and_the_fastest_dtype_take_turns_on_the_same_new_prompts():
    turns = []
    baselines = {"slow": side(turns, "slow", 8), "fast": side(turns, "fast", 4)}
    result = await compare(side(turns, "vigil", 1), baselines, lambda: [object()], rounds=2)
    assert result == Comparison("fast", [(OUTPUT_TOKENS, OUTPUT_TOKENS / 4)] * 2)
    names, chats = zip(*turns[-4:], strict=True)
    assert names == ("vigil", "fast", "fast", "vigil")
    assert chats[0] == chats[1] != chats[2] == chats[3]


async def test_a_side_that_does_less_work_voids_the_comparison():
    short = side([], "vigil", 1, missing_tokens=1)
    with pytest.raises(LoadError, match="every request must have"):
        await compare(short, {"float32": side([], "float32", 1)}, lambda: [[]], rounds=1)


def test_the_ratio_is_taken_within_each_round():
    rows = table({"one": Comparison("float32", [(10, 10), (20, 4), (90, 30)])}).splitlines()
    assert rows[-1] == "| one | 20.0 | 10.0 | float32 | 3.00 | 1.00 to 5.00 |"
