"""The first table of the speed benchmark: Vigil beside its peers, and beside the machine."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.speed.side import Side
from bench.speed.stage import TEXT_MODEL, VISION_MODEL, Stage
from bench.speed.turns import Comparison, Reading, take_turns
from supervisor.drill.prompts import Chat

_IMAGE_ANSWER_TOKENS = 16
# An image's rows, its frame, the words and the template.
_IMAGE_PROMPT_TOKENS = 85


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
    turns = {side.name: partial(turn, side) for side in sides}
    return asyncio.run(take_turns(turns, new_chats, stage.rounds, more_is_better=more_is_better))


def _throughput(
    stage: Stage, sides: Sequence[Side], count: int, tokens: tuple[int, int], weight_bytes: int = 2
) -> tuple[Comparison, float]:
    def turn(side: Side, chats: Sequence[Chat]) -> Awaitable[Reading]:
        return side.tokens_per_s(chats, tokens[1])

    least_s = stage.limits.batch_s(stage.spec(TEXT_MODEL).text, count, *tokens, weight_bytes)
    chats = stage.texts(sides[0], count, tokens[0])
    return _compare(stage, sides, turn, chats, more_is_better=True), count * tokens[1] / least_s


def stream(stage: Stage) -> Row:
    result, limit = _throughput(stage, [stage.text[1], *stage.text_peers], 1, (32, 128))
    return Row("one stream, 32 in and 128 out, tokens/s", result, 1.25, limit)


def int8(stage: Stage) -> Row:
    with stage.serve(TEXT_MODEL, "model.quantization=int8") as (_, ours):
        sides = [ours, *stage.text_peers[:1], *stage.int8_peers]
        result, limit = _throughput(stage, sides, 1, (32, 128), weight_bytes=1)
    return Row("the same with int8 weights, tokens/s", result, 1.8, limit)


def crowd(count: int, stage: Stage) -> Row:
    result, limit = _throughput(stage, [stage.text[1], *stage.text_peers], count, (128, 64))
    return Row(f"{count} at once, 128 in and 64 out, tokens/s", result, 1.5, limit)


def prompt(stage: Stage) -> Row:
    sides = [stage.text[1], *stage.text_peers]
    chats = stage.texts(sides[0], 1, 1024)
    result = _compare(stage, sides, Side.first_token_s, chats, more_is_better=False)
    limit = stage.limits.prefill_s(stage.spec(TEXT_MODEL).text, 1024)
    return Row("first token of a 1,024-token prompt, s", result, 1.3, limit)


def _images_s(stage: Stage, count: int, tokens: int) -> float:
    spec, limits = stage.spec(VISION_MODEL), stage.limits
    return count * limits.tile_s(spec) + limits.batch_s(
        spec.text, count, _IMAGE_PROMPT_TOKENS, tokens
    )


def image(stage: Stage) -> Row:
    sides = [stage.vision[1], *stage.vision_peers]
    result = _compare(stage, sides, Side.first_token_s, stage.images(1), more_is_better=False)
    return Row("first token of a one-tile image, s", result, 1.3, _images_s(stage, 1, 1))


def images(stage: Stage) -> Row:
    def turn(side: Side, chats: Sequence[Chat]) -> Awaitable[Reading]:
        return side.requests_per_s(chats, _IMAGE_ANSWER_TOKENS)

    sides = [stage.vision[1], *stage.vision_peers]
    result = _compare(stage, sides, turn, stage.images(4), more_is_better=True)
    work = f"4 images at once, {_IMAGE_ANSWER_TOKENS} tokens out, requests/s"
    return Row(work, result, 1.3, 4 / _images_s(stage, 4, _IMAGE_ANSWER_TOKENS))


def gap(stage: Stage) -> Row:
    sides = [stage.vision[1], *stage.vision_peers[:1]]
    result = _compare(stage, sides, Side.longest_gap_s, stage.images(2), more_is_better=False)
    return Row("longest gap in a stream while two images arrive, s", result, 20, None)


ROWS: dict[str, Callable[[Stage], Row]] = {
    "stream": stream,
    "int8": int8,
    "16": partial(crowd, 16),
    "64": partial(crowd, 64),
    "prompt": prompt,
    "image": image,
    "images": images,
    "gap": gap,
}
