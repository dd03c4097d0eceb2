"""`torch.ops.npu` on the CPU: the stand-ins, behind the schemas of one real wheel.

torch's dispatcher refuses what the schema does not allow, and the stand-in what the device would
not. An operator without a stand-in does not exist, and neither does an argument that its stand-in
does not compute.
"""

import inspect
from collections import Counter

import torch

from tests.npu.backends.ascend import attention, experts, integers, operators, wheels
from tests.npu.backends.ascend.limits import require

STAND_INS = {
    name: function
    for module in (attention, experts, integers, operators)
    for name, function in vars(module).items()
    if name.startswith("npu_")
}


CALLS = Counter()  # by operator
_installed = {}


def install(version):
    """Replaces the operators of any other version. See `wheels.why_missing` first."""
    if version in _installed:
        return
    while _installed:
        _installed.popitem()[1]._destroy()
    library = _installed[version] = torch.library.Library("npu", "FRAGMENT")
    for name in STAND_INS:
        text = wheels.schemas(version)[name]
        library.define(text)
        library.impl(name, _kernel(torch._C.parse_schema(text)), "CPU")


def _kernel(schema):
    stand_in = STAND_INS[schema.name]
    computed = inspect.signature(stand_in).parameters
    names = [argument.name for argument in schema.arguments]
    defaults = {each.name: each.default_value for each in schema.arguments}

    def kernel(*args, **keywords):
        # The dispatcher leaves out what equals its default.
        given = dict(zip(names, args, strict=False)) | keywords
        for name in given.keys() - computed.keys():
            is_default = not torch.is_tensor(given[name]) and given[name] == defaults[name]
            require(is_default, f"the stand-in does not compute {name}")
        CALLS[schema.name] += 1
        return stand_in(**{k: v for k, v in (defaults | given).items() if k in computed})

    return kernel
