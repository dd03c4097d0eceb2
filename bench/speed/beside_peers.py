"""The first table of the speed benchmark: Vigil beside its peers, and beside the machine."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.speed.side import Side
from bench.speed.stage import VISION_MODEL, Stage
from bench.speed.turns import Comparison, Reading, take_turns
from supervisor.drill.prompts import Chat

_IMAGE_ANSWER_TOKENS = 16
# A tile's rows, and the words and the template beside an image.
_TILE_TOKENS, _OTHER_TOKENS = 64, 21
# A square image at SmolVLM's own size: 4 by 4 tiles, and an overview.
_PAGE_TILES = 17
_PEERS_BY_BITS = {16: "text", 8: "int8", 4: "int4"}


@dataclass(frozen=True)
class Row:
    work: str
    comparison: Comparison
    target: float
    # The figure that the machine's limits allow.
    limit: float | None


def table(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.comparison.figures))
    lines = [["work", *names, "limit", "ratio", "range", "target"], ["---"] * (len(names) + 5)]
    for row in rows:
        ratios = row.comparison.ratios
        ratio = statistics.median(ratios)
        lines.append(
            [
                row.work,
                *(_cell(row, name) for name in names),
                "" if row.limit is None else figure(row.limit),
                f"**{ratio:.2f}**",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{row.target:g}, {'met' if ratio >= row.target else 'missed'}",
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _cell(row: Row, name: str) -> str:
    if (median := row.comparison.median(name)) is None:
        return "too slow" if name in row.comparison.figures else ""
    notes = [] if row.limit is None else [f"{row.comparison.lead(median, row.limit):.0%}"]
    if len(row.comparison.figures[name]) < len(row.comparison.ratios):
        notes.append("one round")
    return figure(median) + (f" ({', '.join(notes)})" if notes else "")


def _compare(
    stage: Stage,
    sides: Sequence[Side],
    turn: Callable[[Side, Sequence[Chat]], Awaitable[Reading]],
    new_chats: Callable[[], Sequence[Chat]],
    *,
    more_is_better: bool,
) -> Comparison:
    def new_round() -> Sequence[Chat]:
        stage.peaks.measure()
        return new_chats()

    turns = {side.name: partial(turn, side) for side in sides}
    return asyncio.run(take_turns(turns, new_round, stage.rounds, more_is_better=more_is_better))


def _text_sides(stage: Stage, bits: int) -> list[Side]:
    return [stage.headline(bits), *stage.peers[_PEERS_BY_BITS[bits]]]


def crowd(count: int, bits: int, target: float, stage: Stage) -> Row:
    sides, (tokens_in, tokens_out) = _text_sides(stage, bits), (16, 64) if count == 1 else (64, 32)

    def turn(side: Side, chats: Sequence[Chat]) -> Awaitable[Reading]:
        return side.tokens_per_s(chats, tokens_out)

    chats = stage.texts(sides[0], count, tokens_in)
    result = _compare(stage, sides, turn, chats, more_is_better=True)
    text = stage.spec(stage.model).text
    least_s = stage.peaks.limits(bits).batch_s(text, count, tokens_in, tokens_out, bits / 8)
    who = "one stream" if count == 1 else f"{count} at once"
    work = f"{bits} bits, {who}, {tokens_in} in and {tokens_out} out, tokens/s"
    return Row(work, result, target, count * tokens_out / least_s)


def prompt(bits: int, target: float, stage: Stage) -> Row:
    sides = _text_sides(stage, bits)
    chats = stage.texts(sides[0], 1, 1024)
    result = _compare(stage, sides, Side.first_token_s, chats, more_is_better=False)
    limit = stage.peaks.limits(bits).prefill_s(stage.spec(stage.model).text, 1024)
    return Row(f"{bits} bits, first token of a 1,024-token prompt, s", result, target, limit)


def _images_s(stage: Stage, count: int, tokens: int, tiles: int = 1) -> float:
    spec, limits = stage.spec(VISION_MODEL), stage.peaks.limits(16)
    text_s = limits.batch_s(spec.text, count, tiles * _TILE_TOKENS + _OTHER_TOKENS, tokens)
    return count * tiles * limits.tile_s(spec) + text_s


def image(stage: Stage) -> Row:
    sides = [stage.vision[1], *stage.peers["vision"]]
    result = _compare(stage, sides, Side.first_token_s, stage.images(1), more_is_better=False)
    return Row("first token of a one-tile image, s", result, 1.4, _images_s(stage, 1, 1))


def page(stage: Stage) -> Row:
    with stage.serve(VISION_MODEL, conf="conf/epd.toml") as (_, ours):
        sides = [ours, *stage.peers["page"]]
        result = _compare(stage, sides, Side.first_token_s, stage.images(1), more_is_better=False)
    work = f"first token of an image at the model's own size, {_PAGE_TILES} tiles, s"
    return Row(work, result, 1.4, _images_s(stage, 1, 1, _PAGE_TILES))


def images(stage: Stage) -> Row:
    def turn(side: Side, chats: Sequence[Chat]) -> Awaitable[Reading]:
        return side.requests_per_s(chats, _IMAGE_ANSWER_TOKENS)

    sides = [stage.vision[1], *stage.peers["vision"]]
    result = _compare(stage, sides, turn, stage.images(4), more_is_better=True)
    work = f"4 images at once, {_IMAGE_ANSWER_TOKENS} tokens out, requests/s"
    return Row(work, result, 1.3, 4 / _images_s(stage, 4, _IMAGE_ANSWER_TOKENS))


def gap(stage: Stage) -> Row:
    sides = [stage.vision[1], *stage.peers["vision"][:1]]
    result = _compare(stage, sides, Side.longest_gap_s, stage.images(2), more_is_better=False)
    return Row("longest gap in a stream while two images arrive, s", result, 20, None)


# Each row, with the flag that gives its peers.
ROWS: dict[str, tuple[str, Callable[[Stage], Row]]] = {
    "stream": ("text", partial(crowd, 1, 16, 0.95)),
    "16": ("text", partial(crowd, 16, 16, 1.2)),
    "64": ("text", partial(crowd, 64, 16, 1.2)),
    "prompt": ("text", partial(prompt, 16, 1.1)),
    "int8": ("int8", partial(crowd, 1, 8, 1.15)),
    "int8-16": ("int8", partial(crowd, 16, 8, 1.6)),
    "int8-prompt": ("int8", partial(prompt, 8, 1.8)),
    "int4": ("int4", partial(crowd, 1, 4, 1.3)),
    "int4-16": ("int4", partial(crowd, 16, 4, 1.6)),
    "int4-prompt": ("int4", partial(prompt, 4, 2.0)),
    "image": ("vision", image),
    "images": ("vision", images),
    "gap": ("vision", gap),
    "page": ("page", page),
}
