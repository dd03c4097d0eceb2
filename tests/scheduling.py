"""A pytest plugin: which tests share an xdist worker, and which start first."""

import functools
import gc
import re

import pytest
from xdist.scheduler import LoadFileScheduling

# Each worker that runs one of their tests would start these servers again.
_SHARED_SERVERS = re.compile(r"\b(guarded|text|tiny|vision)_server\b")
# These keep a core busy, and start no tree.
_COMPUTING = ("tests/npu/", "tests/actors/", "tests/conf/")
# The longest first, so that no worker is left alone with one at the end. The rest are short.
# A file that is named here is a batch of its own, even if it uses a shared server.
_ORDER = (
    "shared servers",
    "supervisor",
    "tests/e2e/test_scenarios.py",
    "tests/e2e/test_soaks.py",
    "tests/e2e/test_drill.py",
    "tests/e2e/test_faults.py",
    "tests/e2e/test_devices.py",
    "tests/e2e/test_two_hosts.py",
    "tests/e2e/test_stores_between_hosts.py",
    "tests/e2e/test_ranks.py",
    "tests/e2e/test_parity.py",
    "tests/e2e/",
    "tests/bench/",
    "tests/npu/backends/cpu/test_kernels_sanitized.py",
    "tests/npu/",
    "",
)


@functools.cache
def _batch_of(root, file):
    """The files of one batch run on one worker."""
    if file.startswith("tests/supervisor/"):
        return "supervisor"  # These mostly wait, and would leave the cores idle if run all at once.
    if file not in _ORDER and _SHARED_SERVERS.search((root / file).read_text()):
        return "shared servers"
    return file


def _batch(config, nodeid):
    return _batch_of(config.rootpath, nodeid.partition("::")[0])


class _ByBatch(LoadFileScheduling):
    """The fourth worker only computes: it fills the others' waits, and adds no tree to theirs."""

    def _split_scope(self, nodeid):
        return _batch(self.config, nodeid)

    def _assign_work_unit(self, node):
        if self.nodes.index(node) == 3:
            batch = next((each for each in self.workqueue if each.startswith(_COMPUTING)), None)
            if batch is None:
                node.shutdown()
                return
            self.workqueue.move_to_end(batch, last=False)
        super()._assign_work_unit(node)


def pytest_xdist_make_scheduler(config, log):
    if config.option.dist != "loadfile":
        return None
    config.option.loadscopereorder = False
    return _ByBatch(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def place(item):
        batch = _batch(config, item.nodeid)
        return next(n for n, start in enumerate(_ORDER) if batch.startswith(start))

    if hasattr(config, "workerinput"):
        items.sort(key=place)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports make millions of objects that stay, and each full collection would visit them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        session.config.add_cleanup(gc.unfreeze)  # or Triton reports leaks at the exit
