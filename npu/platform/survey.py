"""Which device a host has. Free of torch: it asks a process of its own."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from npu.config.config_file import ModelError
from npu.platform.cards import present
from npu.platform.kinds import KINDS

log = logging.getLogger(__name__)

# Without CANN, an installed torch_npu would break `import torch`. Code that needs it imports it.
NO_AUTOLOAD = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


class Card(msgspec.Struct, frozen=True):
    name: str
    memory_bytes: int
    has_bfloat16: bool = True


class Survey(msgspec.Struct, frozen=True):
    """The visible cards of one kind, or why there are none."""

    cards: tuple[Card, ...] = ()
    runtime: str = ""
    problem: str = ""


def choose_device(
    asked: str, look: Callable[[str], Survey], has_files: Callable[[str], object] = present
) -> tuple[str, Survey]:
    """`asked` is model.device. Raises ModelError."""
    for name, kind in KINDS.items():
        if asked != name and not (asked == "auto" and has_files(name)):
            continue
        if (found := look(name)).cards:
            return name, found
        advice = f"({found.problem}); install {kind.install}"
        if asked == name:
            raise ModelError(f'model.device is "{name}", but none can be used {advice}')
        lack = f"this host has /dev/{kind.files}, but no {name} can be used {advice}"
        if not kind.optional:
            raise ModelError(f'{lack}, or set model.device = "cpu"')
        log.warning("%s", lack)
    return "cpu", Survey()


def survey(kind: str, timeout_s: float) -> Survey:
    output, problem = run_module("npu.platform.probe", [kind], timeout_s)
    for line in reversed(output.splitlines()):  # a runtime may print other lines around the JSON
        if line.startswith('{"cards"'):
            return msgspec.json.decode(line, type=Survey)
    return Survey(problem=f"the process that looks for cards {problem or 'said nothing'}")


def run_module(module: str, arguments: list[str], timeout_s: float) -> tuple[str, str]:
    """Runs a module. Returns what it printed, and how it failed, if it did."""
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | NO_AUTOLOAD | {"PYTHONPATH": os.pathsep.join(path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        output, errors = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(errors="replace"), f"hung for {timeout_s:g} s"
    finally:
        process.kill()  # do not wait: a process stuck in the driver may survive this
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
    problem = f"exited with {process.returncode}: {last_line}" if process.returncode else ""
    return output.decode(errors="replace"), problem
