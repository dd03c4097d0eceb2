"""Opens the back end that a model's spec asks for, and tests it before any weight is loaded."""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name

import torch

from npu.backends.accelerator import Accelerator
from npu.backends.base import Backend
from npu.backends.choice import choose_backend
from npu.backends.self_test.checks import HostChecks, Shapes
from npu.backends.self_test.device_checks import DeviceChecks
from npu.backends.self_test.expert_checks import expert_checks
from npu.backends.self_test.findings import Finding, act_on, examine
from npu.config.spec import DType, ModelError, ModelSpec
from npu.distributed.ranks import RankError
from npu.platform.claim import claim
from npu.platform.errors import ErrorGuard
from npu.platform.kinds import KINDS
from npu.runner.progress import Abandoned

Tick = Callable[[str], None]

_CHECKS: dict[str, type[HostChecks | DeviceChecks]] = {"host": HostChecks, "device": DeviceChecks}


def open_tested(
    spec: ModelSpec, kernels: str | None, card: int, shapes: Shapes, need_bytes: int, tick: Tick
) -> Backend:
    """Raises ModelError if the back end cannot run here, or if its self-test refuses the start."""
    backend = open_backend(spec.device, card, kernels or spec.kernels, spec.dtype, tick, need_bytes)
    for finding in self_test(backend, shapes, spec.dtype):
        act_on(finding, backend.device, spec.on_self_test_failure)
    if backend.replaced:
        backend.description += f"; plain torch for {', '.join(backend.replaced)}"
    return backend


def open_backend(
    kind: str, card: int, kernels: str, dtype: DType, tick: Tick, need_bytes: int = 0
) -> Backend:
    if kind == "cpu":
        return choose_backend(kernels, dtype, tick)
    device = claim(kind, card, need_bytes, tick)
    if kernels == "reference":
        plain = Accelerator(device, dtype, tick)
        plain.block_size = KINDS[kind].block_size
        return plain
    backend: Backend = resolve_name(KINDS[kind].backend)(device, dtype, tick)
    return backend


def self_test(backend: Backend, shapes: Shapes, dtype: DType) -> Iterator[Finding]:
    rounding: torch.dtype = getattr(torch, dtype)
    checks = _CHECKS[backend.operator_set](shapes, rounding)
    by_name = checks.by_name() | expert_checks(checks)
    return examine(backend, checks.plain(backend), by_name, rounding)


def describe_numerics(backend: Backend) -> str:
    """What decides how a freshly opened back end rounds. Hosts may differ in their libraries."""
    device, card = backend.device, ""
    if device.type != "cpu":
        card = getattr(torch, device.type).get_device_properties(device.index).name
    return f"{socket.gethostname()}; {card}; {backend.description.replace(str(device), '')}"


def guard(spec: ModelSpec, card: int) -> AbstractContextManager[None]:
    """Surrounds all work on a card. The process survives any error but a DeviceFault."""
    if spec.device == "cpu":
        return nullcontext()
    return ErrorGuard(f"{spec.device}:{card}", Abandoned, ModelError, RankError)
