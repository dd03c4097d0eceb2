"""Turns a conf and a model into a supervision tree."""

import dataclasses
import socket
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from actors.args import ApiArgs, EncoderArgs, EngineArgs, KeeperArgs, TransferArgs
from actors.planning.devices import Placement, replica_counts, worker_names
from actors.planning.memory_plan import Sizes
from actors.planning.state_plan import StatePlan
from conf.schema import Conf
from npu.config.spec import ModelSpec
from npu.platform.kinds import KINDS
from npu.platform.preload import preload
from npu.platform.survey import NO_AUTOLOAD
from npu.platform.threads import worker_env
from supervisor.admin.routes import Question
from supervisor.tree.spec import ActorSpec, Environment, GroupSpec, Node, Timeouts, actors

API = "api-0"
# What the workers wait for, while the API is up already.
WEIGHTS = "weights"

QUESTIONS = (
    Question("GET", "/admin/requests", "api", "requests"),
    Question("GET", "/admin/quarantine", "api", "quarantine"),
    Question("DELETE", "/admin/quarantine", "api", "clear_quarantine"),
    Question("GET", "/admin/transfer", "transfer", "statistics"),
)

_ENTRIES = {
    "api": "actors.api.actor:Api",
    "transfer": "actors.transfer.actor:Transfer",
    "keeper": "actors.keeper.actor:Keeper",
    "encoder": "actors.encoder.actor:Encoder",
    "engine_core": "actors.engine_core.actor:EngineCore",
    "rank": "actors.engine_core.parallel.follower:Follower",
}


def build_tree(
    conf: Conf,
    model: ModelSpec,
    listener: socket.socket | None = None,
    sizes: Sizes | None = None,
    own_host: str | None = None,
) -> GroupSpec:
    """Raises ConfError if the conf does not suit the model. A running tree keeps its `sizes`."""
    sizes = sizes or Sizes.of(conf, model)
    stores = _transfer_hosts(conf, own_host)
    counts = {"transfer": len(stores)} | replica_counts(conf, model)
    counts = {role: count for role, count in counts.items() if count}
    # The API, the transfer actor and a CPU's keeper stay free of torch: small, and quick to start.
    light = _environment("api", "transfer", "keeper")
    workers = ("encoder", "engine_core") if model.vision else ("engine_core",)
    heavy = _environment(*workers, "rank", first=preload(model), spawn=model.device != "cpu")

    interval_s = conf.supervisor.integrity_interval_s

    def stage(role: str, kind: str, args: msgspec.Struct) -> GroupSpec:
        replicas = tuple(
            ActorSpec(
                name=f"{role}-{index}",
                entry=_ENTRIES[kind],
                args=replace(args, integrity_interval_s=interval_s, has_keeper=conf.memory.keeper),
                kind=kind,
                role=role,
                devices=("cpu",),
                hosts=_rotated(conf.stages[role].hosts, index),
                timeouts=_timeouts(conf, role),
                environment=_with(heavy, conf.stages[role].env),
                monitors=(API, *stores),
                needs=WEIGHTS,
                standby=conf.stages[role].standby,
            )
            for index in range(counts[role])
        )
        return GroupSpec(f"{role}s", "one_for_one", replicas, vital=role == "decode")

    def engines(role: str) -> GroupSpec:
        engine, blocks = conf.engine_for(role), sizes.kv_blocks[role]
        own, other = (
            (conf.decode, conf.prefill) if role == "decode" else (conf.prefill, conf.decode)
        )
        args = EngineArgs(model, engine, role == "decode", blocks, sizes.chunk_tokens)
        args = replace(args, staging_chunks=sizes.staging_chunks)
        args = replace(args, state_pages=StatePlan.of(conf, model, role).pages(blocks))
        if role == "decode":
            args = replace(args, speculation=conf.speculation.on(model.device))
        args = replace(args, is_resumed=conf.router.on_failure == "resume")
        if len(sizes.kv_blocks) > 1:
            args = replace(args, other_size=other.tensor_parallel)
        group = stage(role, "engine_core", args)
        replicas = (_ranks(replica, own.tensor_parallel) for replica in actors(group))
        return dataclasses.replace(group, children=tuple(replicas))

    stages = [stage("encoder", "encoder", EncoderArgs(model))] if "encoder" in counts else []
    stages += [engines(role) for role in ("prefill", "decode") if role in counts]
    if sizes.placements:
        stages = [_placed(group, model.device, sizes.placements) for group in stages]
    # A replica is up, and down, to the API when its rank 0 is.
    leaders = (actors(replica)[0].name for group in stages for replica in group.children)
    workers_of_root: tuple[Node, ...] = tuple(stages)
    if conf.memory.keeper:
        workers_of_root = (_under_keepers(conf, model, stages, light),)
    # A request spans the stages, so starvation is judged by the longest stall time-out.
    roles = {*counts, *sizes.kv_blocks}
    longest_stall_s = max(conf.supervisor_for(role).stall_timeout_s for role in roles)
    api = ActorSpec(
        name=API,
        entry=_ENTRIES["api"],
        args=ApiArgs(
            model=model,
            names=conf.model.served_names,
            api=conf.api,
            supervisor=replace(conf.supervisor, stall_timeout_s=longest_stall_s),
            router=conf.router,
            replicas=counts,
            max_len=sizes.max_len,
            prefill_capacity=sizes.kv_blocks.get("prefill", 0) * model.block_size,
            decode_capacity=sizes.kv_blocks["decode"] * model.block_size,
            embedding_bytes=sizes.embedding_bytes,
            chat_template=conf.model.chat_template,
            chat_template_kwargs=conf.model.chat_template_kwargs,
            otlp_endpoint=conf.tracing.otlp_endpoint,
            keeps_kv=conf.memory.keeper and conf.engine_for("decode").prefix_cache,
            uses_store=conf.transfer.backend != "shm",
        ),
        kind="api",
        role="api",
        timeouts=_timeouts(conf, "api"),
        environment=light,
        monitors=(*stores, *leaders),
        dispatches=True,
        listener=listener,
        vital=True,
    )
    transfers = (
        ActorSpec(
            name=name,
            entry=_ENTRIES["transfer"],
            args=TransferArgs(sizes.embedding_bytes, sizes.kv_bytes, conf.transfer, len(stores)),
            kind="transfer",
            role="transfer",
            hosts=hosts,
            timeouts=_timeouts(conf, "transfer"),
            environment=light,
            monitors=("root",),
        )
        for name, hosts in stores.items()
    )
    return GroupSpec("root", "one_for_one", (api, *transfers, *workers_of_root))


def _under_keepers(
    conf: Conf, model: ModelSpec, stages: list[GroupSpec], light: Environment
) -> GroupSpec:
    """A keeper for each device of each host where a worker may run, and then the stages.

    A keeper's name depends on its place alone, so scaling renames none.
    """
    listed = (host for stage in conf.stages.values() for host in stage.hosts or [""])
    hosts, environment = list(dict.fromkeys(listed)), light
    if kind := KINDS.get(model.device):
        imports = (kind.extension, "actors.keeper.card_regions")
        environment = _with(_environment("keeper", first=imports, spawn=True), {})
    keepers: dict[int, ActorSpec] = {}

    def keeper_at(host: str, device: str) -> str:
        card = int(device.partition(":")[2]) if kind else None
        number = hosts.index(host) * max(len(model.card_bytes), 1) + (card or 0)
        keepers[number] = ActorSpec(
            name=f"keeper-{number}",
            entry=_ENTRIES["keeper"],
            args=KeeperArgs(model.device, card),
            kind="keeper",
            role="keeper",
            devices=(device,),
            hosts=(host,) if host else (),
            timeouts=_timeouts(conf, "keeper"),
            environment=environment,
        )
        return keepers[number].name

    def kept(worker: ActorSpec) -> ActorSpec:
        own = (keeper_at(host, worker.devices[0]) for host in worker.places)
        return dataclasses.replace(worker, monitors=(*worker.monitors, *own))

    stages = [_with_actors(group, kept) for group in stages]
    in_order = (keepers[number] for number in sorted(keepers))
    return GroupSpec("workers", "rest_for_one", (*in_order, *stages))


def _transfer_hosts(conf: Conf, own_host: str | None) -> dict[str, tuple[str, ...]]:
    """Each transfer actor's `hosts`, by name: the supervisor's host, and every host listed."""
    listed = dict.fromkeys(host for stage in conf.stages.values() for host in stage.hosts)
    places: list[tuple[str, ...]] = [(), *((host,) for host in listed if host != own_host)]
    return {f"transfer-{index}": hosts for index, hosts in enumerate(places)}


def _rotated(hosts: list[str], index: int) -> tuple[str, ...]:
    """Replicas are assigned to the hosts round-robin, and each may fall back on the others."""
    turn = index % len(hosts) if hosts else 0
    return (*hosts[turn:], *hosts[:turn])


def _ranks(replica: ActorSpec, size: int) -> Node:
    """The replica as a group of `size` actors, none of which is of any use without the others."""
    if size == 1:
        return replica
    assert isinstance(replica.args, EngineArgs)
    names = worker_names(replica.name, size)
    stores = tuple(name for name in replica.monitors if name != API)
    ranks = tuple(
        dataclasses.replace(
            replica,
            name=name,
            entry=_ENTRIES["rank"] if rank else replica.entry,
            args=replace(replica.args, ranks=names, rank=rank),
            monitors=stores if rank else (*replica.monitors, replica.name),
        )
        for rank, name in enumerate(names)
    )
    return GroupSpec(replica.name, "one_for_all", ranks)


def _placed(group: GroupSpec, kind: str, placements: Mapping[str, Placement]) -> GroupSpec:
    def place(node: ActorSpec) -> ActorSpec:
        assert node.args is not None
        card = placements[node.name].card
        args = replace(node.args, card=card)
        return dataclasses.replace(node, args=args, devices=(f"{kind}:{card}",))

    return _with_actors(group, place)


def _with_actors(group: GroupSpec, change: Callable[[ActorSpec], ActorSpec]) -> GroupSpec:
    children = (
        _with_actors(child, change) if isinstance(child, GroupSpec) else change(child)
        for child in group.children
    )
    return dataclasses.replace(group, children=tuple(children))


def _with(environment: Environment, variables: Mapping[str, str]) -> Environment:
    merged = {**dict(environment.variables), **variables}
    return dataclasses.replace(environment, variables=tuple(merged.items()))


def _environment(*kinds: str, first: tuple[str, ...] = (), spawn: bool = False) -> Environment:
    modules = tuple(_ENTRIES[kind].partition(":")[0] for kind in kinds)
    # The weights are on disk before a worker starts, so it has no reason to ask the hub.
    variables = worker_env() | NO_AUTOLOAD | {"HF_HUB_OFFLINE": "1"}
    return Environment(first + modules, tuple(variables.items()), spawn)


def _timeouts(conf: Conf, role: str) -> Timeouts:
    return msgspec.convert(conf.supervisor_for(role), Timeouts, from_attributes=True)
