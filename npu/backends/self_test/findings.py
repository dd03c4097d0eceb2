"""Runs each of a back end's fused operators once, against plain torch in float32 on the host."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu.backends.base import Backend, methods_of
from npu.config.spec import ModelError
from npu.platform.errors import DeviceFault, classify, is_lasting

log = logging.getLogger(__name__)

# As shares of the largest expected value. A wrong operator is off by about that whole value.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}

# A card's own matmul, draw, delta net and experts are as much in doubt as a fused operator.
_ALWAYS_CHECKED = ("prepare", "sampler", "delta_net", "prepare_experts")

# A check returns its results on the host. Its inputs are the same on every back end.
Check = Callable[[Any], Tensor]


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Finding:
    operator: str
    # Why it cannot be used, if it cannot.
    failure: str | None = None

    def __str__(self) -> str:
        return f"{self.operator}: " + (f"FAILED, {self.failure}" if self.failure else "ok")


def examine(
    backend: Backend, plain: Backend, checks: Mapping[str, Check], dtype: torch.dtype
) -> Iterator[Finding]:
    """Replaces each operator that fails with `plain`'s, so that later checks build on sound ones.

    Raises DeviceFault if one leaves the device unusable.
    """
    for name, check in checks.items():
        is_plain = all(
            getattr(type(backend), each) is getattr(type(plain), each) for each in methods_of(name)
        )
        if is_plain and (name not in _ALWAYS_CHECKED or backend.device == plain.device):
            continue
        backend.pace.mark(f"the self-test of {name}")
        expected = check(plain)
        failure = _failure(backend, check, expected, dtype)
        if failure and (second := backend.second_choice(name)):
            setattr(backend, name, second)
            if not _failure(backend, check, expected, dtype):
                log.warning("%s takes its second form on %s: %s", name, backend.device, failure)
                failure = None
        if failure:
            backend.fall_back(name, type(plain))
            if again := _failure(backend, check, expected, dtype):
                raise DeviceFault(
                    f"{name} failed its self-test on {backend.device} ({failure}), and then so did "
                    f'plain torch ({again}); model.kernels = "reference" runs no fused operator'
                )
        yield Finding(name, failure)


def act_on(finding: Finding, device: torch.device, policy: str) -> None:
    """`policy` is model.on_self_test_failure."""
    if finding.failure is None:
        return
    problem = f"{finding.operator} failed its self-test on {device}: {finding.failure}"
    if policy == "refuse":
        raise ModelError(f'{problem}; model.on_self_test_failure is "refuse"')
    log.warning("%s; plain torch takes its place, which is slower", problem)


def require_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raises Disagreement unless they differ by no more than rounding to `dtype` explains."""
    if actual.shape != expected.shape:
        raise Disagreement(f"its result is {list(actual.shape)}, not {list(expected.shape)}")
    error = float((actual.float() - expected.float()).abs().max())
    allowed = _TOLERANCES[dtype] * float(expected.abs().max())
    if not error <= allowed:
        raise Disagreement(f"it is off by {error:.3g}, where rounding explains {allowed:.3g}")


def explain(error: Exception, device: torch.device) -> str:
    """Why an operator failed. Raises DeviceFault if the device is affected too."""
    if is_lasting(error):
        raise classify(error, str(device)) from error
    kind = "" if isinstance(error, Disagreement) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:300]


def _failure(backend: Backend, check: Check, expected: Tensor, dtype: torch.dtype) -> str | None:
    try:
        require_close(check(backend), expected, dtype)
    except Exception as error:
        return explain(error, backend.device)
    return None
