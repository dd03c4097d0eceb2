"""Tests this host's device, and prints what a bug report needs. It loads no weights."""

import argparse
import os
import platform
import sys
import textwrap
from collections.abc import Iterator
from functools import partial
from importlib import metadata

import msgspec

from actors.planning.devices import MB, dtype_on
from conf.loader import ConfError
from conf.schema import Conf
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.config.hub import locate
from npu.config.spec import ModelError, ModelSpec, read_spec
from npu.platform.cards import health_line, physical_id, present
from npu.platform.kinds import KINDS
from npu.platform.memory import host_memory_bytes
from npu.platform.survey import choose_device, run_module, survey
from npu.platform.threads import cpu_budget
from supervisor import __version__
from supervisor.commands.flags.settings import add_conf_flags, load_conf

_PACKAGES = ("torch", "torch_npu", "triton", "transformers", "numpy")
# Named one by one, since a report is made to be published.
_VARIABLES = ("ASCEND_HOME_PATH", "TASK_QUEUE_ENABLE", *(kind.visible for kind in KINDS.values()))


def main(argv: list[str]) -> int:
    """0 if all is well, 1 if the device is not, and 2 for a bad conf."""
    parser = argparse.ArgumentParser(
        prog="python -m supervisor doctor", description=__doc__, allow_abbrev=False
    )
    add_conf_flags(parser)
    flags = parser.parse_args(argv)
    try:
        conf = load_conf(flags)
        print(*_about_the_host(), sep="\n", flush=True)
        # The default model is not worth a download, least of all on a host with no network.
        is_default = conf.model.name == load_conf(parser.parse_args([])).model.name
        return 0 if _examine(conf, None if is_default else _read_model(conf)) else 1
    except (ConfError, ModelError) as error:
        print(f"vigil: {error}", file=sys.stderr)
        return 2


def _about_the_host() -> Iterator[str]:
    yield f"vigil {__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield ", ".join(map(_version, _PACKAGES))
    builds = ", ".join(filter(is_built, supported_instruction_sets())) or "none"
    yield f"cpu: {cpu_budget()} cores, {host_memory_bytes() // MB:,} MB; native kernels: {builds}"
    for name, kind in KINDS.items():
        yield f"{name}: files /dev/{kind.files}: {', '.join(present(name)) or 'none'}"
    yield from (f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _read_model(conf: Conf) -> ModelSpec:
    model = read_spec(
        locate(conf.model.name, for_plan=True), conf.model.dtype, conf.model.processor
    )
    return msgspec.structs.replace(model, int8_at_load=conf.model.quantization == "int8")


def _examine(conf: Conf, model: ModelSpec | None) -> bool:
    """Each card in a process of its own, so that one that hangs or crashes is reported too."""
    asked, timeouts = conf.model, conf.supervisor
    try:
        kind, found = choose_device(
            asked.device, partial(survey, timeout_s=timeouts.load_timeout_s)
        )
    except ModelError as error:
        print(f"FAILED: {error}")
        return False
    stored = model.dtype if model else "bfloat16" if asked.dtype == "auto" else asked.dtype
    dtype = dtype_on(kind, found.cards, asked.dtype, stored)
    print(f'model.device = "{asked.device}": {kind} {found.runtime}'.rstrip())
    has_passed = True
    for index in range(len(found.cards) or 1):
        device = "cpu"
        if found.cards:
            card, name = found.cards[index], f"{kind}:{index}"
            device = f"{name} (card {physical_id(name)}), {card.name}, "
            device += f"{card.memory_bytes // MB:,} MB, {health_line(name)}"
        print(f"\nself-test on {device}", flush=True)
        arguments = [kind, str(index), asked.kernels, dtype]
        arguments += [msgspec.json.encode(model).decode()] if model else []
        output, problem = run_module(
            "npu.backends.self_test.report", arguments, timeouts.compile_timeout_s
        )
        print(textwrap.indent(output, "  "), end="")
        if problem:
            print(f"  FAILED: the self-test {problem}")
        has_passed &= not problem
    return has_passed
