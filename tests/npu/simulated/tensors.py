"""Tensors on a simulated card. They compute on the CPU, and are as strict as a card's.

An operation may not mix them with the host's tensors, and inside a step nothing may make the host
wait. What a non-blocking copy brings to the host is garbage until an event has been waited for.
"""

import os
import sys
import threading
import weakref
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# Their results' values or shapes must reach the host at once.
_READ_BACK = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_READ_BACK |= {aten.index_fill, aten.index_fill_}  # torch_npu reads their indexes one by one
_STEPS = {"LanguageRunner.launch", "LanguageRunner.collect", "VisionRunner._embed"}
_STEPS |= {"LanguageRunner.read_kv", "LanguageRunner.write_kv"}
_STEPS |= {"LanguageRunner.read_state", "LanguageRunner.write_state"}
_WRONG, _MISSING = (os.environ.get(f"SIMULATED_NPU_{name}") for name in ("WRONG", "MISSING"))


class Card:
    current = None
    # The operations of the graph that is being captured, if one is.
    recording = None
    downloads = []  # noqa: RUF012 - one card to a process
    gives_nan = False
    # A kernel or a collective never ends, and so nothing that was launched after it does.
    is_stuck = False
    on_kernel = None


_pinned = weakref.WeakSet()
_libraries = []


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        assert Card.current is not None, "set_device comes first"
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=f"npu:{Card.current}", **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is aten.copy_.default and not all(isinstance(each, cls) for each in args[:2]):
            return _cross(*args, **kwargs)
        if Card.is_stuck and func.overloadpacket.__name__.endswith("_"):
            return args[0]  # it waits behind the kernel that hangs
        if "device" in kwargs:
            if kwargs["device"].type == "cpu":
                wait_for_card(f"{func} to the host")
                return func(args[0].host, *args[1:], **kwargs)
            kwargs["device"] = torch.device("cpu")
        if func.overloadpacket in _READ_BACK:
            wait_for_card(str(func))
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if any(each.ndim and not isinstance(each, cls) for each in tensors):
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        given = {id(each.host): each for each in tensors if isinstance(each, cls)}
        args, kwargs = tree_map_only(cls, lambda each: each.host, (args, kwargs))
        compute = partial(_compute, func)
        result = compute(*args, **kwargs)
        if Card.recording is not None and not func.is_view:
            Card.recording.append((compute, args, kwargs, result))

        def wrap(host):
            own = given.get(id(host))
            return own if own is not None and own.shape == host.shape else cls(host)

        return tree_map_only(torch.Tensor, wrap, result)


def wait_for_card(what):
    frame = sys._getframe()
    while frame is not None:
        if frame.f_code.co_qualname in _STEPS or Card.recording is not None:
            raise RuntimeError(f"{what} makes the host wait inside {frame.f_code.co_qualname}")
        frame = frame.f_back


def install():
    def empty(size, stride=None, *, dtype=None, device=None, **_):
        assert device.index in (None, Card.current), f"{device} is not this process's card"
        host = (
            torch.empty_strided(size, stride, dtype=dtype) if stride else _empty(size, dtype=dtype)
        )
        return OnCard(host.fill_(torch.nan if host.is_floating_point() else 1))

    def arange(*bounds, dtype=None, **_):
        return OnCard(torch.arange(*bounds, dtype=dtype))

    _libraries.append(library := torch.library.Library("aten", "IMPL", "PrivateUse1"))
    for name in ("empty.memory_format", "empty_strided"):
        library.impl(name, empty)
    for name in ("arange", "arange.start", "arange.start_step"):
        library.impl(name, arange)
    torch.Tensor.pin_memory = lambda self: _pin(self.clone())
    torch.empty = lambda *shape, pin_memory=False, **options: (
        _pin(_empty(*shape, **options)) if pin_memory else _empty(*shape, **options)
    )
    torch.Generator = _Generator


_empty = torch.empty


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator()


def _pin(tensor):
    _pinned.add(storage := tensor.untyped_storage())
    weakref.finalize(storage, _free_pinned, threading.get_ident()).atexit = False
    return tensor


def _free_pinned(owner):
    """On a thread that has chosen no card, torch_npu would open card 0 for this."""
    if threading.get_ident() != owner:
        print("pinned memory was freed on another thread", file=sys.stderr, flush=True)
        os._exit(1)


def _compute(func, /, *args, **kwargs):
    name = func.overloadpacket.__name__
    if name == _MISSING:
        raise RuntimeError(f"aclnn's {name} is not in libopapi.so, or libopapi.so is not found")
    if name == "npu_swiglu":
        Card.on_kernel()
    result = func(*args, **kwargs)
    if name == _WRONG or (Card.gives_nan and name == "npu_rms_norm"):
        tree_leaves(result)[0].mul_(torch.nan if Card.gives_nan else -1)
    return result


def _cross(target, source, non_blocking=False):
    host = source if isinstance(target, OnCard) else target
    if not non_blocking or host.untyped_storage() not in _pinned or Card.recording is not None:
        wait_for_card("a copy that is not from or to pinned memory")
        non_blocking = False
    if isinstance(target, OnCard):
        target.host.copy_(source)
    elif non_blocking:
        Card.downloads.append((target.fill_(77), source.host.clone()))
    else:
        target.copy_(source.host)
    return target
