"""Operator schemas, read from torch_npu's real wheels. Those cannot be imported without CANN."""

import functools
import re
import zipfile
from pathlib import Path

VERSIONS = ("2.13.0", "2.7.1")
FOLDER = Path(__file__).parents[4] / ".wheels"


def wheel(version):
    return next(FOLDER.glob(f"torch_npu-{version}-*.whl"), None)


def why_missing(version):
    if wheel(version):
        return None
    command = f"pip download --no-deps --dest {FOLDER.name} torch-npu=={version}"
    return f"the wheel of torch_npu {version} is absent: {command}"


@functools.cache
def schemas(version):
    """By overload. The text is the library's, since the wheel's YAML differs from what runs."""
    with zipfile.ZipFile(wheel(version)) as files:
        library = files.read("torch_npu/lib/libtorch_npu.so")
    found = re.finditer(rb"\0((npu_[\w.]+)\([ -~]*\) -> [ -~]+)(?=\0)", library)
    return {match[2].decode(): match[1].decode() for match in found}
