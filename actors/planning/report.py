"""The memory plan as the table that --check prints."""

from collections.abc import Iterator, Mapping

from actors.planning.devices import MB
from actors.planning.memory_plan import Sizes
from actors.planning.needs import Device
from actors.planning.state_plan import StatePlan
from conf.schema import Conf
from npu.config.cache_spec import PAGES_PER_SEQUENCE
from npu.config.spec import ModelSpec


def describe(conf: Conf, model: ModelSpec, *, on_cards: bool = False) -> list[str]:
    sizes = Sizes.of(conf, model, on_cards=on_cards)
    *cards, host = sizes.devices
    rows: list[tuple[str, ...]] = [
        ("memory plan, MB", "weights", "activations", "KV", "head-room", "total")
    ]
    for device in cards or [host]:
        rows += _rows(device, sizes.kv_blocks)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
    store = sizes.embedding_bytes + sizes.kv_bytes
    total = host.used(sizes.kv_blocks) + host.head_room
    lines.append(
        f"host memory: {in_mb(total)} MB, of which the store is {in_mb(store)} "
        f"and the API's bodies and answers {conf.api.max_memory_mb:,g}"
    )
    lines += _capacities(conf, model, sizes)
    if on_cards and not model.card_bytes:
        verdict = "also fits" if Sizes.of(conf, model).fits else "does not fit"
        lines.append(
            f"without cards, the model {verdict} in this host's memory; "
            "--set memory.cards_mb=[] plans for what this host has"
        )
    return lines


def _rows(device: Device, blocks: Mapping[str, int]) -> Iterator[tuple[str, ...]]:
    def row(name: str, *parts: int) -> tuple[str, ...]:
        return name, *(in_mb(part) if part else "" for part in (*parts, sum(parts)))

    parts = device.weights, device.activations, device.kv(blocks), device.head_room
    yield row(f"{device.name}, of {in_mb(device.memory)}", *parts)
    for need in device.needs:
        yield row(f"  {need.name}", need.weights, need.activations, need.kv(blocks), need.head_room)
    if device.shared:
        yield row("  less weights mapped twice", -device.shared, 0, 0, 0)


def _capacities(conf: Conf, model: ModelSpec, sizes: Sizes) -> Iterator[str]:
    max_len, token = sizes.max_len, model.kv_bytes_per_token
    for role, blocks in sizes.kv_blocks.items():
        requests = min(
            blocks // -(-max_len // model.block_size), conf.engine_for(role).max_sequences
        )
        if pages := StatePlan.of(conf, model, role).pages(blocks):
            requests = min(requests, most := pages // PAGES_PER_SEQUENCE)
            yield (
                f"each {role} engine: {pages:,} recurrent states of {in_mb(model.state_bytes)} MB, "
                f"counted under KV, which are enough for {most:,} requests at once"
            )
        yield (
            f"each {role} engine: KV for {blocks * model.block_size:,} tokens; "
            f"requests of max_len ({max_len:,}) at once: {requests}"
        )
    if "prefill" in sizes.kv_blocks:
        yield (
            f"KV hand-over: {token:,} bytes a token, {in_mb(max_len * token)} MB for max_len, "
            f"in chunks of up to {sizes.chunk_tokens:,} tokens"
        )
    else:
        yield f"KV hand-over: none, since decode prefills for itself; {token:,} bytes a token"
    if rows := model.max_image_rows:
        size = in_mb(rows * model.embedding_bytes_per_token)
        yield f"an image: at most {rows:,} tokens, whose embeddings are {size} MB"


def in_mb(size: int) -> str:
    return f"{size / MB:,.0f}" if abs(size) >= 10 * MB else f"{size / MB:.2g}"
