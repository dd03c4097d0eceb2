"""Tests this host's device, and prints what a bug report needs.

With --full it also serves a random model of Qwen2.5-VL-7B's shape, checks its answers, measures its
speed and hangs a worker. That needs 17 GB in $TMPDIR and no network, and ends within 8 minutes.
"""

import argparse
import math
import os
import platform
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

import msgspec

from actors.planning.devices import MB, dtype_on
from conf.loader import ConfError
from conf.schema import Conf
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.config.hub import locate
from npu.config.spec import DType, ModelError, ModelSpec, read_spec
from npu.platform.cards import health_line, physical_id, present
from npu.platform.kinds import KINDS
from npu.platform.memory import host_memory_bytes
from npu.platform.survey import Survey, choose_device, run_module, survey
from npu.platform.threads import cpu_budget
from supervisor import __version__
from supervisor.commands.doctor.full import FullCheck
from supervisor.commands.doctor.report import Report
from supervisor.commands.flags.settings import add_conf_flags, load_conf
from supervisor.commands.flags.vllm import parse_flags

# Of the 8 minutes, the rest is for stopping the server and deleting the checkpoint.
_FULL_S = 450
_PACKAGES = ("torch", "torch_npu", "triton", "transformers", "numpy")
# Only these variables are listed, since a report is meant to be published.
_VARIABLES = ("ASCEND_HOME_PATH", "TASK_QUEUE_ENABLE", *(kind.visible for kind in KINDS.values()))


def main(argv: list[str]) -> int:
    """0 if all is well, 1 if the device is not, and 2 for a bad conf."""
    parser = argparse.ArgumentParser(
        prog="python -m supervisor doctor", description=__doc__, allow_abbrev=False
    )
    add_conf_flags(parser)
    parser.add_argument("--full", action="store_true", help="every check that needs a card")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="a copy (with --full: vigil-doctor.txt)"
    )
    parser.add_argument(
        "--shrink",
        type=int,
        choices=(1, 2, 4, 8, 16),
        default=1,
        help="a trial of --full, with two layers that are this many times narrower",
    )
    flags = parse_flags(parser, argv)
    file = flags.report or (Path("vigil-doctor.txt") if flags.full else None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the checkpoint is deleted
    try:
        conf = load_conf(flags)
        report = Report(file, _FULL_S if flags.full else math.inf)
        report.say(*_about_the_host())
        # The default model is not worth a download, least of all on a host with no network.
        is_default = conf.model.name == load_conf(parse_flags(parser, [])).model.name
        _examine(report, conf, None if is_default else _read_model(conf), flags)
    except (ConfError, ModelError, OSError) as error:
        print(f"vigil: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("vigil: interrupted", file=sys.stderr)
        return 1
    if flags.full:
        verdict = "Every check passed" if report.has_passed else "A check FAILED"
        report.say("", f"{verdict}, in {report.elapsed_s:.0f} s. This report is in {file}.")
    return 0 if report.has_passed else 1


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
        locate(conf.model.name, conf.model.revision, for_plan=True),
        conf.model.dtype,
        conf.model.processor,
        conf.model.config_overrides,
    )
    return msgspec.structs.replace(model, quantize_at_load=conf.model.quantization)


def _examine(
    report: Report, conf: Conf, model: ModelSpec | None, flags: argparse.Namespace
) -> None:
    asked, look = conf.model, partial(survey, timeout_s=conf.supervisor.load_timeout_s)
    try:
        kind, found = choose_device(asked.device, look)
    except ModelError as error:
        report.check(False, str(error))
        return
    stored = model.dtype if model else "bfloat16" if asked.dtype == "auto" else asked.dtype
    dtype = dtype_on(kind, found.cards, asked.dtype, stored)
    report.say(f'model.device = "{asked.device}": {kind} {found.runtime}'.rstrip())
    if flags.full and not found.cards and flags.shrink == 1:
        raise ConfError("--full needs a card; on the CPU, add --shrink 16 for a trial")
    _self_tests(report, conf, model, kind, found, dtype)
    if flags.full:
        FullCheck(report, kind, found.cards, dtype, flags.set, flags.shrink).run()


def _self_tests(
    report: Report, conf: Conf, model: ModelSpec | None, kind: str, found: Survey, dtype: DType
) -> None:
    """Tests each card in its own process, so that a card that hangs or crashes is reported too."""
    given = [msgspec.json.encode(model).decode()] if model else []
    timeout_s = min(conf.supervisor.compile_timeout_s, report.limit_s / 4)

    def test(index: int) -> tuple[str, str]:
        arguments = [kind, str(index), conf.model.kernels, dtype, *given]
        return run_module("npu.backends.self_test.report", arguments, timeout_s)

    with ThreadPoolExecutor(count := len(found.cards) or 1) as pool:
        for index, (output, problem) in enumerate(pool.map(test, range(count))):
            device = "cpu"
            if found.cards:
                card, name = found.cards[index], f"{kind}:{index}"
                device = f"{name} (card {physical_id(name)}), {card.name}, "
                device += f"{card.memory_bytes // MB:,} MB, {health_line(name)}"
            report.say("", f"self-test on {device}", *(f"  {each}" for each in output.splitlines()))
            if problem:
                report.check(False, f"the self-test {problem}")
