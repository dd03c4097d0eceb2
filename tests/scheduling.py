"""A pytest plugin: which tests share an xdist worker, and which start first."""

import functools
import gc
import re
from pathlib import Path

import pytest
from xdist.scheduler import LoadFileScheduling

_CHECKOUT = Path(__file__).parents[1]
# Each worker that runs one of their tests would start these servers again.
_SHARED_SERVERS = re.compile(r"\b(guarded|text|tiny|vision)_server\b")
# The longest first, so that no worker is left alone with one at the end. The rest are short.
_ORDER = (
    "shared servers",
    "supervisor",
    "tests/e2e/test_scenarios.py",
    "tests/npu/test_kernels_sanitized.py",
    "tests/e2e/",
    "tests/npu/test_conformance",
    "tests/npu/",
    "",
)


@functools.cache
def _batch_of(file):
    """The files of one batch run on one worker."""
    if file.startswith("tests/supervisor/"):
        return "supervisor"  # These mostly wait, and would leave the cores idle if run all at once.
    if file not in _ORDER and _SHARED_SERVERS.search((_CHECKOUT / file).read_text()):
        return "shared servers"
    return file


def _batch(nodeid):
    return _batch_of(nodeid.partition("::")[0])


class _ByBatch(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return _batch(nodeid)


def pytest_xdist_make_scheduler(config, log):
    if config.option.dist != "loadfile":
        return None
    config.option.loadscopereorder = False
    return _ByBatch(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def place(item):
        return next(n for n, start in enumerate(_ORDER) if _batch(item.nodeid).startswith(start))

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
