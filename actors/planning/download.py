"""Gets the model onto a host, pins its files, and checks that every host has the same ones."""

import asyncio
import dataclasses
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from actors.args import EncoderArgs, EngineArgs
from conf.schema import Conf
from npu.config import hub, identity, modelscope
from npu.config.spec import ModelError, ModelSpec, weight_files
from npu.platform.threads import worker_env
from npu.weights.digest import PIECE_BYTES, Content, read_weights
from supervisor.cluster.messages import Welcome
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.background import in_background
from supervisor.tree.spec import ActorSpec

log = logging.getLogger(__name__)

T = TypeVar("T")

_READERS = 8
_REPORT_INTERVAL_S = 5.0
# Requests wait to be told of a crash, so a slow disk must not delay its explanation.
_EXPLAIN_S = 0.25


class _Wanted(msgspec.Struct):
    # A hub id with its commit, or an absolute path.
    name: str
    revision: str | None
    digests: dict[str, str]
    download_timeout_s: float
    draft: "_Wanted | None" = None


class _Facts(msgspec.Struct):
    folder: str
    weights: dict[str, Content]
    descriptions: dict[str, Content]
    # Thread counts follow that host's cores.
    variables: dict[str, str]
    draft: "_Facts | None" = None


class ModelProvision:
    """The supervisor's side of providing the model. `provide` is the agent's side."""

    def __init__(self, conf: Conf, model: ModelSpec) -> None:
        self._conf = conf
        self._own_variables = worker_env()
        timeout_s = conf.supervisor.download_timeout_s
        wanted = _wanted(conf.model.name, model, timeout_s)
        if model.draft is not None and conf.speculation.model is not None:
            wanted.draft = _wanted(conf.speculation.model, model.draft, timeout_s)
        self.welcome = Welcome(f"{__name__}:{provide.__name__}", msgspec.msgpack.encode(wanted))

    def adapt(self, spec: ActorSpec, facts: bytes) -> ActorSpec:
        there, args = msgspec.msgpack.decode(facts, type=_Facts), spec.args
        if isinstance(args, EncoderArgs | EngineArgs):
            args = replace(args, model=_as_found(args.model, there))
        stage = self._conf.stages.get(spec.role)
        ours = self._own_variables.items() - (stage.env if stage else {}).items()
        kept = dict(each for each in spec.environment.variables if each not in ours)
        variables = tuple((there.variables | kept).items())
        environment = dataclasses.replace(spec.environment, variables=variables)
        return dataclasses.replace(spec, args=args, environment=environment)


def _wanted(name: str, model: ModelSpec, timeout_s: float) -> _Wanted:
    path = Path(name).expanduser()
    if model.revision and not path.is_dir():
        # ModelScope's revision is a branch, which may move before a host joins.
        digests = identity.digests(model) if modelscope.is_chosen() else {}
        return _Wanted(name, model.revision, digests, timeout_s)
    # Each host resolves its own symlinks, so send the path as the conf has it.
    name = str(path.absolute()) if path.is_dir() else model.folder
    return _Wanted(name, None, identity.digests(model), timeout_s)


def _as_found(model: ModelSpec, there: _Facts) -> ModelSpec:
    return replace(
        model,
        folder=there.folder,
        descriptions=there.descriptions,
        weights=_with_stamps(model.weights, there.weights),
        draft=_as_found(model.draft, there.draft) if model.draft and there.draft else None,
    )


async def provide(args: bytes, clock: AwakeClock) -> bytes:
    wanted = msgspec.msgpack.decode(args, type=_Wanted)
    facts = await _provide(wanted, clock)
    facts.draft = await _provide(wanted.draft, clock) if wanted.draft else None
    return msgspec.msgpack.encode(facts)


async def _provide(wanted: _Wanted, clock: AwakeClock) -> _Facts:
    name, allowance_s = wanted.name, wanted.download_timeout_s

    def require_same(found: dict[str, Content], names: set[str]) -> None:
        for file in sorted(names & wanted.digests.keys()):
            here, digest = found[file].digest if file in found else "missing", wanted.digests[file]
            if here != digest:
                raise ModelError(
                    f"its model {name} is not the supervisor's: "
                    f"{file} is {here[:12]} here, not {digest[:12]}"
                )

    try:
        async with clock.timeout(allowance_s):
            folder = await in_background("locate", lambda: hub.locate(name, wanted.revision))
            descriptions = await in_background("read", lambda: identity.read_descriptions(folder))
        require_same(descriptions, set(descriptions))
        if hub.missing_weights(folder):
            log.info("downloading the weights of %s", name)
            await download(name, folder, clock, allowance_s)
        weights = await _read_all(folder, clock, allowance_s)
        require_same(descriptions | weights, set(wanted.digests))
    except TimeoutError:
        raise CannotStart(f"the files of {name} were not read in {allowance_s:g} s") from None
    except (ModelError, OSError) as error:
        raise CannotStart(str(error)) from None
    return _Facts(str(folder), weights, descriptions, worker_env())


async def download(name: str, folder: Path, clock: AwakeClock, allowance_s: float) -> None:
    """Raises ModelError, also after `allowance_s` without progress."""
    stalled = (
        f"the download of {name} made no progress for {allowance_s:g} s "
        "(supervisor.download_timeout_s)"
    )
    await _while_moving(partial(hub.fetch_weights, name, folder), clock, allowance_s, stalled)


async def pin_weights(model: ModelSpec, clock: AwakeClock, allowance_s: float) -> None:
    """Fills in `model.weights`, which every actor's spec shares. Raises ModelError."""
    if model.draft is not None:  # first, since the fingerprint is known once the model is pinned
        await pin_weights(model.draft, clock, allowance_s)
    if not model.weights:
        model.weights.update(await _read_all(Path(model.folder), clock, allowance_s))


async def explain_crash(model: ModelSpec, cause: str) -> str:
    """Explains a SIGBUS, which a process gets when a file that it has mapped is truncated."""
    if "SIGBUS" not in cause:
        return cause
    looking = in_background("stat", partial(identity.touched_weights, model))
    await asyncio.wait([looking], timeout=_EXPLAIN_S)
    if looking.done() and (touched := looking.result()):
        return f"{cause}: {identity.ModelChanged(touched[0])}"
    return cause


def _with_stamps(pinned: dict[str, Content], there: dict[str, Content]) -> dict[str, Content]:
    """A file with other content keeps the supervisor's stamp, so the worker will refuse it."""
    same = (name for name in pinned if name in there and there[name].digest == pinned[name].digest)
    return pinned | {name: there[name] for name in same}


async def _read_all(folder: Path, clock: AwakeClock, allowance_s: float) -> dict[str, Content]:
    """This also brings the files into the page cache, where the workers then find them."""
    names = await in_background("list", partial(weight_files, folder))
    found: dict[str, Content] = {}
    readers, pieces = asyncio.Semaphore(_READERS), dict.fromkeys(names, 0)

    def scan(name: str, moved: Callable[[], None]) -> Content:
        def tick() -> None:
            pieces[name] += 1
            moved()

        return read_weights(folder / name, tick)

    async def read(name: str) -> None:
        stalled = f"the reading of {folder / name} made no progress for {allowance_s:g} s"
        async with readers:
            found[name] = await _while_moving(partial(scan, name), clock, allowance_s, stalled)

    async def report() -> None:
        """Logs progress on a timer, since on a slow disk a single file takes minutes."""
        while True:
            await asyncio.sleep(_REPORT_INTERVAL_S)
            log.info(
                "reading the weights for their fingerprint, once on this host: "
                "%.1f GB so far, and %d of %d files are done",
                sum(pieces.values()) * PIECE_BYTES / 2**30,
                len(found),
                len(names),
            )

    reporting = asyncio.create_task(report())
    try:
        async with asyncio.TaskGroup() as group:
            for name in names:
                group.create_task(read(name))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        reporting.cancel()
    return {name: found[name] for name in names}


async def _while_moving(
    work: Callable[[Callable[[], None]], T], clock: AwakeClock, allowance_s: float, stalled: str
) -> T:
    """Runs `work` on a thread. It must call its argument at least every `allowance_s`."""
    moved = threading.Event()
    running = in_background("model files", lambda: work(moved.set))
    moved_at = clock.now()
    try:
        while not (await asyncio.wait([running], timeout=0.25))[0]:
            if moved.is_set():
                moved.clear()
                moved_at = clock.now()
            elif clock.now() - moved_at > allowance_s:
                raise ModelError(stalled)
        return running.result()
    finally:
        running.cancel()
