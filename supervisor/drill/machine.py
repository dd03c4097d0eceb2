"""Names the machine, for the line under a table of figures."""

import os
import platform
import re
from pathlib import Path


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    notable = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimddp")
    features = [flag for flag in notable if flag in info]
    count = len(os.sched_getaffinity(0))
    cores = f"{count} core{'s' * (count > 1)}"
    return f"{name[1] if name else platform.machine()} ({', '.join([cores, *features])})"
