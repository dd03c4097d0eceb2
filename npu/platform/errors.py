"""Which of a device's errors a process survives. Free of torch.

After a failed launch, torch_npu drops every later one with a mere log line. So a process that
caught the error and went on could serve stale tokens, and the rule is to survive almost nothing.
"""

import re

_REFUSED_ALLOCATION = re.compile(r"(NPU|CUDA) out of memory\. Tried to allocate")
# Any of these means that the runtime has failed, whatever the error's type.
_RUNTIME = re.compile(
    r"The Inner error is reported as above|NPU function error|error code is \d|EL0004|CUDA error"
)
_MEMORY = re.compile(
    r"\b50705[345]\b|UCE ERROR|HBM MULTI BIT ECC ERROR|SUSPECT MEM ERROR|uncorrectable ECC error"
)
# Faults of a core, time-outs, broken links, and a failed launch that was queued.
_LASTING = re.compile(r"The Inner error is reported as above|\b(5070\d\d|107022)\b|CUDA error")
_MEMORY_MARK = "memory fault: "


class DeviceFault(BaseException):
    """Ends the process. No handler of a request's errors may catch it."""


def is_memory_fault(cause: str) -> bool:
    """Whether a worker's last line names a memory fault. A card with two is not trusted."""
    return cause.startswith(f"{DeviceFault.__name__}: {_MEMORY_MARK}")


def names_memory_fault(text: str) -> bool:
    return _MEMORY.search(text) is not None


def is_refused_allocation(error: Exception) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def is_lasting(error: Exception) -> bool:
    """Whether the error is worse than an operator that is missing or refuses its arguments."""
    return bool(_LASTING.search(str(error)) or _MEMORY.search(str(error)))


def classify(error: Exception, device: str) -> BaseException:
    """What to raise in place of an error from work on `device`: perhaps itself."""
    text = " ".join(str(error).split())
    is_torchs = isinstance(error, RuntimeError)
    if not is_torchs and isinstance(error, MemoryError | ValueError | IndexError):
        return error  # from the host, which checks a step before it launches any of it
    if memory := _MEMORY.search(text):
        # First, since the cause of a crash is cut short, and the runtime's reports are long.
        return DeviceFault(f"{_MEMORY_MARK}{memory[0]} on {device}: {text}")
    # Match the message, since torch_npu 2.7.1 has no OutOfMemoryError.
    if is_torchs and _REFUSED_ALLOCATION.match(text) and not _RUNTIME.search(text):
        return MemoryError(text)
    return DeviceFault(f"{type(error).__name__} on {device}: {text}")


class ErrorGuard:
    """Surrounds all work on a card, and classifies what that raises, unless it is `passed`."""

    def __init__(self, device: str, *passed: type[Exception]) -> None:
        self._device, self._passed = device, passed
        self._fault: DeviceFault | None = None

    def __enter__(self) -> None:
        if self._fault is not None:
            raise self._fault  # the caller that waited for the failed work had been cancelled

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, self._passed):
            return
        verdict = classify(error, self._device)
        if isinstance(verdict, DeviceFault):
            self._fault = verdict
        if verdict is not error:
            raise verdict from error
