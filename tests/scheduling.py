"""A pytest plugin: which tests share an xdist worker, and which start first."""

import gc

import pytest
from xdist.scheduler import LoadGroupScheduling

# Each worker that runs one of their tests would start these servers again.
_SHARED_SERVERS = {"guarded_server", "text_server", "tiny_server", "vision_server"}
_SHARING = "shared-servers"
# These keep a core busy, and start no tree.
_COMPUTING = ("tests/npu/", "tests/actors/", "tests/conf/")
# The longest first, so that no worker is left alone with one at the end. The rest are short.
# A file that is named here is a batch of its own, even if it uses a shared server.
_ORDER = (
    _SHARING,
    "supervisor",
    "tests/e2e/test_families.py",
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


def _batch(nodeid):
    """The tests of one batch run on one worker. xdist adds a test's group to its id."""
    if nodeid.startswith("tests/supervisor/"):
        return "supervisor"  # These mostly wait, and would leave the cores idle if run all at once.
    return _SHARING if nodeid.endswith(f"@{_SHARING}") else nodeid.partition("::")[0]


class _ByBatch(LoadGroupScheduling):
    """The fourth worker only computes: it fills the others' waits, and adds no tree to theirs."""

    def _split_scope(self, nodeid):
        return _batch(nodeid)

    def _assign_work_unit(self, node):
        if self.nodes.index(node) == 3:
            batch = next((each for each in self.workqueue if each.startswith(_COMPUTING)), None)
            if batch is None:
                node.shutdown()
                return
            self.workqueue.move_to_end(batch, last=False)
        super()._assign_work_unit(node)


def pytest_xdist_make_scheduler(config, log):
    if config.option.dist != "loadgroup":
        return None
    config.option.loadscopereorder = False
    return _ByBatch(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def file_of(item):
        return item.nodeid.partition("::")[0]

    def place(item):
        batch = _SHARING if item.get_closest_marker("xdist_group") else _batch(item.nodeid)
        return next(n for n, start in enumerate(_ORDER) if batch.startswith(start))

    sharing = {file_of(item) for item in items if _SHARED_SERVERS.intersection(item.fixturenames)}
    for item in items:
        if file_of(item) in sharing and file_of(item) not in _ORDER:
            item.add_marker(pytest.mark.xdist_group(_SHARING))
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
