"""Where the model runs: the device that the conf asks for, and each worker's card."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from msgspec.structs import replace

from actors.planning.speculation import with_speculation
from conf.loader import ConfError
from conf.schema import Conf, EngineStageConf
from npu.config.identity import read_descriptions, read_own_template
from npu.config.overrides import sampling_defaults
from npu.config.spec import DeviceKind, DType, ModelSpec, read_spec
from npu.platform.kinds import KINDS
from npu.platform.survey import Card, choose_device, survey

log = logging.getLogger(__name__)

MB = 1 << 20


class Placement(NamedTuple):
    # The host that its replica prefers, or "" for the supervisor's.
    host: str
    card: int


def model_for(conf: Conf, folder: str | Path, *, for_plan: bool = False) -> ModelSpec:
    """The model in `folder`, as the conf wants it run. Raises ModelError or ConfError.

    It asks the cards, unless the conf describes them and they may be in another machine.
    """
    descriptions = read_descriptions(Path(folder))  # read first, so that a later edit is detected
    asked = conf.model
    model = read_spec(folder, asked.dtype, asked.processor, asked.config_overrides)
    _check_environments(conf)
    is_remote = conf.cluster.ray_address is not None and asked.device in KINDS
    if conf.memory.cards_mb and (for_plan or is_remote):
        kind: str = asked.device if asked.device in KINDS else "cpu"
        sizes_mb = conf.memory.cards_mb if kind in KINDS else []
        cards = tuple(Card(kind, int(size * MB)) for size in sizes_mb)
    else:
        look = partial(survey, timeout_s=conf.supervisor.load_timeout_s)
        kind, found = choose_device(asked.device, look)
        cards = found.cards
        _check_keys(conf, kind)
    dtype = dtype_on(kind, cards, asked.dtype, model.dtype)
    model = replace(
        model,
        descriptions=descriptions,
        own_template=read_own_template(asked.chat_template),
        sampling=sampling_defaults(Path(folder), asked.generation_config, asked.sampling),
        dtype=dtype,
        device=cast(DeviceKind, kind),
        card_bytes=tuple(card.memory_bytes for card in cards),
        kernels=asked.kernels,
        quantize_at_load=asked.quantization,
        on_self_test_failure=asked.on_self_test_failure,
    )
    return with_speculation(model, conf.speculation, for_plan=for_plan)


def log_choice(conf: Conf, model: ModelSpec) -> None:
    sizes = Counter(model.card_bytes).items()
    cards = "".join(f"; {count} x {size // MB:,} MB" for size, count in sizes)
    log.info(
        'model.device = "%s": %s, in %s%s', conf.model.device, model.device, model.dtype, cards
    )


def dtype_on(kind: str, cards: tuple[Card, ...], asked: str, dtype: DType) -> DType:
    """`dtype` is the one asked for, or under "auto" the checkpoint's."""
    lack: DType | None = None
    if dtype == "float32" and kind in KINDS and not KINDS[kind].has_float32:
        lack, dtype = dtype, "bfloat16"
    if dtype == "bfloat16" and not all(card.has_bfloat16 for card in cards):
        lack, dtype = dtype, "float16"
    if lack and asked != "auto":
        raise ConfError(f'model.dtype is "{asked}", which these cards lack; "auto" takes {dtype}')
    return dtype


def assign_cards(
    conf: Conf, model: ModelSpec, count: int, source: str, kept: Mapping[str, Placement] = {}
) -> dict[str, Placement]:
    """Assigns each worker one of its host's `count` cards, as `source` says.

    Workers that are `kept`, or that the conf places, stay where they are. The others take the cards
    with the fewest workers. Raises ConfError.
    """
    placements: dict[str, Placement] = {}
    unseated: list[tuple[str, tuple[str, ...]]] = []
    for role, index, names in _replicas(conf, model):
        stage = conf.stages[role]
        host = stage.hosts[index % len(stage.hosts)] if stage.hosts else ""
        if len(names) > count:
            raise ConfError(
                f"{role}.tensor_parallel is {len(names)}, but each rank needs a card of its own, "
                f"and {source} {count}"
            )
        if index < len(stage.devices):
            if (last := max(stage.devices[index])) >= count:
                raise ConfError(f"{role}.devices names card {last}, but {source} {count}, from 0")
            placements |= {
                n: Placement(host, c) for n, c in zip(names, stage.devices[index], strict=True)
            }
        elif names[0] in kept:
            placements |= {name: kept[name] for name in names}
        else:
            unseated.append((host, names))
    for host, names in unseated:
        taken = Counter(placements.values())
        emptiest = sorted((Placement(host, card) for card in range(count)), key=taken.__getitem__)
        placements |= dict(zip(names, emptiest, strict=False))
    return placements


def replica_counts(conf: Conf, model: ModelSpec) -> dict[str, int]:
    """By role. A model that takes no images has no encoder stage, whatever the conf says."""
    stages = conf.stages.items()
    return {role: stage.replicas for role, stage in stages if model.vision or role != "encoder"}


def worker_names(replica: str, size: int) -> tuple[str, ...]:
    """The actors of a replica with this tensor-parallel size, by rank."""
    return tuple(f"{replica}.rank-{rank}" for rank in range(size)) if size > 1 else (replica,)


def _replicas(conf: Conf, model: ModelSpec) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """Each replica's role, index and workers, in the order of the tree."""
    for role, count in replica_counts(conf, model).items():
        stage = conf.stages[role]
        size = stage.tensor_parallel if isinstance(stage, EngineStageConf) else 1
        for index in range(count):
            yield role, index, worker_names(f"{role}-{index}", size)


def _check_keys(conf: Conf, kind: str) -> None:
    if kind != "cpu" and (kernels := conf.model.kernels) not in ("auto", "reference"):
        raise ConfError(f'model.kernels is "{kernels}", which is for the CPU, and not for {kind}')
    for role, stage in conf.stages.items():
        if kind == "cpu" and stage.devices:
            raise ConfError(f"{role}.devices names cards, but the model runs on the CPU")


def _check_environments(conf: Conf) -> None:
    for role, stage in conf.stages.items():
        for name in stage.env:
            if any(name == kind.visible for kind in KINDS.values()):
                raise ConfError(
                    f"{role}.env sets {name}, which would hide from the memory plan where its "
                    f"workers are; set it for the whole server, and choose with {role}.devices"
                )
