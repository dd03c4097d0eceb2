"""A host with simulated NPUs, for the processes that a test starts."""

import json
import os
import zipfile
from pathlib import Path

import pytest

from tests.npu.backends.ascend import wheels

_NPU_SMI = """#!/bin/sh
printf '\\tNPU ID : %s\\n\\tHealth : Alarm on %s\\n\\tPCIe Bus Info : 0000:FF:1F.7\\n' "$3" "$3"
"""


class Machine:
    """`flaws` are WRONG or MISSING, which name an operator, STALE_GRAPHS or BROKEN_CAPTURE,
    which name a card, PEAK, in bytes, or NO_SHARING. That names a card that refuses to export its
    memory, and every other card's exports then open as zeros."""

    def __init__(self, folder, version=wheels.VERSIONS[0], cards="4,5", **flaws):
        if reason := wheels.why_missing(version):
            pytest.skip(reason)
        self.folder = folder
        (folder / "schemas.json").write_text(json.dumps(wheels.schemas(version)))
        with zipfile.ZipFile(wheels.wheel(version)) as files:
            for name in ("multiprocessing/reductions.py", "utils/storage.py"):
                (folder / Path(name).name).write_bytes(files.read(f"torch_npu/{name}"))
        (folder / "npu-smi").write_text(_NPU_SMI)
        (folder / "npu-smi").chmod(0o755)
        own = {"FOLDER": str(folder), "VERSION": version, **flaws}
        self.env = {f"SIMULATED_NPU_{name}": value for name, value in own.items()} | {
            "PYTHONPATH": str(Path(__file__).parent),
            "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
            "ASCEND_RT_VISIBLE_DEVICES": cards,
            "ASCEND_PROCESS_LOG_PATH": str(folder),
            "OMP_NUM_THREADS": "1",
        }

    def inject(self, pid, fault):
        """At its next wait: "hang", "nan" for ever, "read back", or an error with this text.

        Or, in its next layer, "hang a kernel".
        """
        (draft := self.folder / "draft").write_text(fault)
        draft.rename(self.folder / f"fault-{pid}")

    def taken(self, card):
        """While this file exists, the card has no free memory."""
        return self.folder / f"taken-{card}"

    def shared(self, card):
        """The files of the memory that has been exported from the card, and not freed."""
        return sorted(self.folder.glob(f"shared-{card}-*"))

    def has_replayed(self, pid):
        """Since the last call."""
        if found := (mark := self.folder / f"replayed-{pid}").exists():
            mark.unlink()
        return found
