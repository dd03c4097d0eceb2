import pytest
import torch

from npu.platform.errors import DeviceFault, ErrorGuard, is_lasting, is_memory_fault

REFUSED = "NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 60.96 GiB total capacity)"
QUEUED = "The Inner error is reported as above. The process exits for this inner error"


def coded(code, words=""):
    return RuntimeError(f"{'x' * 2000}\nNPU function error: {words}, error code is {code}\n")


def verdict(error):
    with pytest.raises(BaseException) as raised, ErrorGuard("npu:1"):
        raise error
    return raised.value


@pytest.mark.parametrize("text", [REFUSED, "CUDA out of memory. Tried to allocate 20.00 MiB"])
@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, RuntimeError], ids=["typed", "2.7.1"])
def test_a_refused_allocation_is_survived(kind, text):
    assert type(verdict(kind(text))) is MemoryError


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(QUEUED),
        torch.OutOfMemoryError(f"{REFUSED} {QUEUED}"),
        torch.OutOfMemoryError(f"{REFUSED} EL0004"),
        RuntimeError(f"{REFUSED} {QUEUED}"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("words that nobody has seen before"),
        KeyError("from a compiler"),
        *map(coded, (207001, 507011, 507015, 507018, 507035, 507014, 507034, 507046, 507047)),
        *map(coded, (507048, 507056, 507057, 107022, 107001, 507033, 561002)),
    ],
    ids=lambda error: str(error)[-24:].strip(),
)
def test_any_other_error_ends_the_process_and_is_not_held_against_the_card(error):
    fault = verdict(error)
    assert type(fault) is DeviceFault and not isinstance(fault, Exception)
    assert not is_memory_fault(f"DeviceFault: {fault}")


@pytest.mark.parametrize(
    "error",
    [
        coded(507053, "UCE ERROR"),
        coded(507054),
        coded(0, "SUSPECT MEM ERROR"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
    ],
    ids=["UCE", "ECC", "suspect", "CUDA"],
)
def test_a_memory_fault_is_known_from_the_start_of_its_cause(error):
    assert is_memory_fault(f"DeviceFault: {verdict(error)}"[:100])
    assert is_lasting(error)


def test_a_users_words_in_a_crash_are_no_memory_fault():
    assert not is_memory_fault("KeyError: 'DeviceFault: memory fault: UCE ERROR'")
    error = IndexError("token 507053 is outside the vocabulary")
    assert verdict(error) is error


def test_after_a_fault_that_nobody_saw_no_more_work_begins():
    guard = ErrorGuard("npu:0")
    with pytest.raises(DeviceFault), guard:
        raise coded(507011)
    with pytest.raises(DeviceFault, match="507011"), guard:
        pytest.fail("it could have served stale tokens")
