"""The speed benchmark's rows for speculative decoding, all at temperature 0.

Made-up words would not do here, since how often a guess is right depends on the text.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, cycle, islice

from bench.speed import beside_itself, beside_peers
from bench.speed.side import Side
from bench.speed.stage import TEXT_MODEL, Stage
from bench.speed.turns import Comparison, Reading, take_turns
from supervisor.drill.prompts import Chat

_CHAT_TOKENS, _CHATS_A_ROUND = 80, 2
_EDIT_TOKENS = 160
# The default on the CPU.
_DEFAULT = "speculation.method=ngram"

# Each has an answer of more than `_CHAT_TOKENS`.
CHATS = (
    "Explain in detail why the sky is blue, and why sunsets are red.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Plan a three-day visit to Rome for a family with two small children.",
    "A train goes 180 km in 2.5 hours. How long does it need for 450 km? Show every step.",
    "Write a polite email that asks my landlord to repair the heating before winter.",
    "What are the main differences between TCP and UDP? Give examples of when to use each.",
    "Tell a story about a lighthouse keeper who finds a message in a bottle.",
    "Give me a step-by-step recipe for vegetable soup.",
    "Describe the causes and the consequences of the French Revolution.",
    "How should a beginner train for a first 10 km race?",
)
_PROGRAM = '''def summarize_orders(orders, tax_rate):
    """Returns the total price of the paid orders for each customer."""
    totals = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        price = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 10:
            price = price * 0.9
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + price * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranked:
        print(f"{customer}: {total:.2f}")
    print(f"{len(ranked)} customers have paid {sum(totals.values()):.2f} in all")
    return dict(ranked)'''
_NOTICE = (
    "The town library will be closed from Monday to Thursday next week, because the roof of the "
    "reading room has to be repaired. Books that are due during those days can be returned on "
    "Friday without a fine, or left in the box beside the main entrance. The children's story hour "
    "moves to the community centre in Mill Street, where it begins at ten o'clock as usual. "
    "Members who have reserved a computer will get a message with a new date. The mobile library "
    "will make an extra stop at the market square on Monday afternoon, and it can take requests "
    "for any title in the catalogue. We are sorry for the trouble, and we thank all our readers "
    "for their patience. Questions can be sent to the front desk, which answers within two days. "
    "After the repairs, the reading room will have twelve more seats and better lighting."
)
EDITS = (
    f"Rename `totals` to `sums` in this code, and print all of it again:\n\n{_PROGRAM}",
    f"Repeat this notice word for word, but with Tuesday in place of Monday:\n\n{_NOTICE}",
    f"Add type hints to this function, and change nothing else:\n\n{_PROGRAM}",
)


def _in_rotation(texts: Sequence[str], each_round: int) -> Callable[[], list[Chat]]:
    """A text that comes again begins differently, so that no prefix cache has it."""
    numbered = zip(count(1), cycle(texts))
    return lambda: [
        [{"role": "user", "content": f"Task {number}. {text}"}]
        for number, text in islice(numbered, each_round)
    ]


async def _one_by_one(side: Side, tokens: int, chats: Sequence[Chat]) -> Reading:
    readings = [await side.tokens_per_s([chat], tokens) for chat in chats]
    speed = len(readings) / sum(1 / each.figure for each in readings)
    return Reading(speed, sum(each.prompt_tokens for each in readings))


def _compare(
    stage: Stage, sides: Mapping[str, Side], chats: Callable[[], list[Chat]], tokens: int
) -> Comparison:
    turns = {name: partial(_one_by_one, side, tokens) for name, side in sides.items()}
    return asyncio.run(take_turns(turns, chats, stage.rounds, more_is_better=True))


def draft(peers: str, beside: str, target: float, stage: Stage) -> beside_peers.Row:
    settings = "speculation.method=draft", f"speculation.model={TEXT_MODEL}"
    with stage.serve(stage.model, *settings) as (_, ours):
        sides = {side.name: side for side in (ours, *stage.peers[peers])}
        result = _compare(stage, sides, _in_rotation(CHATS, _CHATS_A_ROUND), _CHAT_TOKENS)
    work = f"16 bits, one stream of chat with the 135M as its draft, beside {beside}, tokens/s"
    return beside_peers.Row(work, result, target, None)


def ngram(stage: Stage) -> Iterator[beside_itself.Row]:
    with stage.serve(stage.model, _DEFAULT) as (_, default):
        sides = {"n-gram": default, "none": stage.headline(16)}
        gains = _compare(stage, sides, _in_rotation(EDITS, 1), _EDIT_TOKENS).ratios
        what = "one stream that edits or quotes its prompt, with n-gram lookup, times as fast"
        yield beside_itself.Row(what, gains, 2.5, True)
        kept = _compare(stage, sides, _in_rotation(CHATS, _CHATS_A_ROUND), _CHAT_TOKENS).ratios
    what = "one stream of chat with the default speculation, of its speed without"
    yield beside_itself.Row(what, [100 * ratio for ratio in kept], 98, True, "%")


def crowd(stage: Stage) -> Iterator[beside_itself.Row]:
    """On the small model, where the host's work weighs most."""
    with stage.serve(TEXT_MODEL, _DEFAULT) as (_, default):
        sides = {"default": default, "none": stage.text[1]}
        turns = {name: partial(side.tokens_per_s, tokens=64) for name, side in sides.items()}
        chats = _in_rotation(CHATS, 64)
        kept = asyncio.run(take_turns(turns, chats, stage.rounds, more_is_better=True)).ratios
    what = "throughput at 64 at once with the default speculation, of that without"
    yield beside_itself.Row(what, [100 * ratio for ratio in kept], 98, True, "%")


BESIDE_PEERS: dict[str, tuple[str, Callable[[Stage], beside_peers.Row]]] = {
    "draft": ("text", partial(draft, "text", "peers without one", 1.7)),
    "same-draft": ("draft", partial(draft, "draft", "a peer with the same", 1.0)),
}
BESIDE_ITSELF: dict[str, Callable[[Stage], Iterator[beside_itself.Row]]] = {
    "ngram": ngram,
    "ngram-64": crowd,
}
