"""Memory that simulated cards share between processes.

The Python functions are the real wheel's. Only the three calls into its C++ have stand-ins, which
keep each export in a file.
"""

import ast
import os
import sys
import types
import uuid
import weakref

import torch

from tests.npu.simulated.runtime import FOLDER
from tests.npu.simulated.tensors import Card, OnCard

_BROKEN = os.environ.get("SIMULATED_NPU_NO_SHARING")
_CALLS = ("_share_npu_", "_new_shared_npu", "_release_ipc_counter_npu")
_on_card = weakref.WeakValueDictionary()
_opened = set()
_released = []


def _share_npu_(storage):
    if str(Card.current) == _BROKEN:
        raise RuntimeError("aclrtIpcMemGetExportKey: the feature is not supported")
    host = _on_card[storage._cdata].host
    assert host.data_ptr() not in _opened, "a received tensor cannot be sent on"
    name = f"shared-{Card.current}-{uuid.uuid4().hex}"
    shared = torch.from_file(str(FOLDER / name), True, host.nbytes, dtype=torch.uint8)
    host.set_(shared.copy_(host))
    return Card.current, name.encode(), host.nbytes, 0, name.encode(), 0, None, False


def _new_shared_npu(device, handle, size, offset, counter, counter_offset, event, waits):
    assert (device, offset) == (Card.current, 0) and (FOLDER / handle.decode()).exists()
    shared = torch.from_file(str(FOLDER / handle.decode()), True, size, dtype=torch.uint8)
    storage = (torch.zeros_like(shared) if _BROKEN else shared).untyped_storage()
    _opened.add(storage.data_ptr())
    return storage


def _release_ipc_counter_npu(counter, counter_offset):
    _released.append(counter.decode())


def ipc_collect():
    while _released:
        (FOLDER / _released.pop()).unlink()


def install(torch_npu):
    def typed_storage(tensor):
        _on_card[tensor.untyped_storage()._cdata] = tensor
        return torch.Tensor._typed_storage(tensor)

    def rebuild_tensor(storage, *layout):
        tensor = rebuild(storage, *layout)
        return OnCard(tensor) if tensor.data_ptr() in _opened else tensor

    OnCard._typed_storage = typed_storage
    rebuild, torch._utils._rebuild_tensor = torch._utils._rebuild_tensor, rebuild_tensor
    # The older wheel was made for a torch that had named tensors.
    unnamed = types.SimpleNamespace(check_serializing_named_tensor=lambda tensor: None)
    vars(torch).setdefault("_namedtensor_internals", unnamed)
    torch_npu._C = types.SimpleNamespace(**{name: globals()[name] for name in _CALLS})
    torch_npu.npu._lazy_init, torch_npu.npu.ipc_collect = lambda: None, ipc_collect
    _run_sharing_of_storage({"torch": torch, "torch_npu": torch_npu})
    name = "torch_npu.multiprocessing.reductions"
    reductions = sys.modules[name] = types.ModuleType(name)
    exec((FOLDER / "reductions.py").read_text(), vars(reductions))
    reductions._add_reductions_methods()


def _run_sharing_of_storage(names):
    """Defines and attaches those of the wheel's storage methods that share memory."""
    module = ast.parse((FOLDER / "storage.py").read_text())
    functions = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
    chosen = [each for name, each in functions.items() if name.endswith(_CALLS)]
    for statement in functions["_add_storage_methods"].body:
        if any(call in ast.unparse(statement) for call in _CALLS):
            chosen.append(statement)
    exec("from __future__ import annotations\n" + "\n".join(map(ast.unparse, chosen)), names)
