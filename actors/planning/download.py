"""Gets the model onto a host, and checks that every host has the same one."""

import asyncio
import dataclasses
import hashlib
import logging
import threading
from pathlib import Path

import msgspec
from msgspec.structs import replace

from actors.args import EncoderArgs, EngineArgs
from conf.schema import Conf
from npu.config import hub
from npu.config.spec import ModelError, weight_files
from npu.platform.threads import worker_env
from supervisor.cluster.messages import Welcome
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.background import in_background
from supervisor.tree.spec import ActorSpec

log = logging.getLogger(__name__)

_DESCRIPTIONS = ("config.json", "tokenizer.json", "*processor_config.json")
# To read a large model whole would take minutes.
_SAMPLES, _SAMPLE_BYTES = 64, 16 << 10


class _Wanted(msgspec.Struct):
    # A hub id, or an absolute path.
    name: str
    fingerprint: dict[str, str]
    download_timeout_s: float


class _Facts(msgspec.Struct):
    folder: str
    # Thread counts follow that host's cores.
    variables: dict[str, str]


class ModelProvision:
    """The supervisor's side. `provide` is the agent's."""

    def __init__(self, conf: Conf, folder: Path) -> None:
        self._conf = conf
        self._own_variables = worker_env()
        on_hub = not Path(conf.model.name).expanduser().is_dir()
        name = conf.model.name if on_hub else str(folder.absolute())
        wanted = _Wanted(name, _fingerprint(name, folder), conf.supervisor.download_timeout_s)
        self.welcome = Welcome(f"{__name__}:{provide.__name__}", msgspec.msgpack.encode(wanted))

    def adapt(self, spec: ActorSpec, facts: bytes) -> ActorSpec:
        there, args = msgspec.msgpack.decode(facts, type=_Facts), spec.args
        if isinstance(args, EncoderArgs | EngineArgs):
            args = replace(args, model=replace(args.model, folder=there.folder))
        stage = self._conf.stages.get(spec.role)
        ours = self._own_variables.items() - (stage.env if stage else {}).items()
        kept = dict(each for each in spec.environment.variables if each not in ours)
        variables = tuple((there.variables | kept).items())
        environment = dataclasses.replace(spec.environment, variables=variables)
        return dataclasses.replace(spec, args=args, environment=environment)


async def provide(args: bytes, clock: AwakeClock) -> bytes:
    wanted = msgspec.msgpack.decode(args, type=_Wanted)
    name, allowance_s = wanted.name, wanted.download_timeout_s
    try:
        async with clock.timeout(allowance_s):
            folder = await in_background("locate", lambda: hub.locate(name))
            found = await in_background("fingerprint", lambda: _fingerprint(name, folder))
        for part, digest in wanted.fingerprint.items():
            if (here := found.get(part, "missing")) != digest:
                raise ModelError(
                    f"its model {name} is not the supervisor's: {part} is {here} here, not {digest}"
                )
        if hub.missing_weights(folder):
            log.info("downloading the weights of %s", name)
            await download(name, folder, clock, allowance_s)
    except TimeoutError:
        raise CannotStart(f"the files of {name} were not read in {allowance_s:g} s") from None
    except (ModelError, OSError) as error:
        raise CannotStart(str(error)) from None
    return msgspec.msgpack.encode(_Facts(str(folder), worker_env()))


async def download(name: str, folder: Path, clock: AwakeClock, allowance_s: float) -> None:
    """Raises ModelError, also after `allowance_s` without progress."""
    moved = threading.Event()
    fetching = in_background("download", lambda: hub.fetch_weights(name, folder, moved.set))
    moved_at = clock.now()
    try:
        while not fetching.done():
            await asyncio.wait([fetching], timeout=0.25)
            if moved.is_set():
                moved.clear()
                moved_at = clock.now()
            elif clock.now() - moved_at > allowance_s:
                raise ModelError(
                    f"the download of {name} made no progress for {allowance_s:g} s "
                    "(supervisor.download_timeout_s)"
                )
        fetching.result()
    finally:
        fetching.cancel()


def _fingerprint(name: str, folder: Path) -> dict[str, str]:
    if not Path(name).is_absolute():
        return {"the revision": folder.name}  # the hub's cache names a folder after its commit
    files = [file for pattern in _DESCRIPTIONS for file in folder.glob(pattern)]
    whole = {file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:12] for file in files}
    return whole | {file: _sampled_digest(folder / file) for file in weight_files(folder)}


def _sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
