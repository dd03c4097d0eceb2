"""The sharing calls against the real signatures. The simulated NPU also runs torch_npu's."""

import ast
import inspect
import zipfile
from pkgutil import resolve_name

import pytest
import torch

from npu.kept.card_ipc import Export
from npu.platform.kinds import KINDS
from tests.npu.backends.ascend import wheels

LAYOUT = ["tensor_cls", "tensor_size", "tensor_stride", "tensor_offset", "storage_cls", "dtype"]
# torch's name for each field of an Export.
NAMES = {
    "device": "storage_device",
    "handle": "storage_handle",
    "storage_bytes": "storage_size_bytes",
    "storage_offset": "storage_offset_bytes",
    "counter_file": "ref_counter_handle",
    "counter_offset": "ref_counter_offset",
    "event": "event_handle",
    "waits_for_event": "event_sync_required",
}
PARAMETERS = LAYOUT + [NAMES.get(field, field) for field in Export._fields]


def test_cuda_rebuilds_a_tensor_from_what_an_export_holds():
    kind = KINDS["cuda"]
    assert list(inspect.signature(resolve_name(kind.rebuild_shared)).parameters) == PARAMETERS
    assert hasattr(torch.UntypedStorage, kind.release_shared)


@pytest.mark.parametrize("version", wheels.VERSIONS)
def test_ascend_rebuilds_a_tensor_from_what_an_export_holds(version):
    if reason := wheels.why_missing(version):
        pytest.skip(reason)
    module, _, name = KINDS["npu"].rebuild_shared.partition(":")
    with zipfile.ZipFile(wheels.wheel(version)) as files:
        source = ast.parse(files.read(module.replace(".", "/") + ".py"))
        exported = files.read("torch_npu/npu/__init__.py").decode()
    [function] = (each for each in source.body if getattr(each, "name", "") == name)
    assert [each.arg for each in function.args.args] == PARAMETERS
    assert all(f'"{call}"' in exported for call in ("ipc_collect", "empty_cache", "synchronize"))
