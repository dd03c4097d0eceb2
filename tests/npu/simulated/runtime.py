"""`torch.npu` for the simulated card: devices, memory, events, graphs and HCCL."""

import os
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.npu.simulated.tensors import Card, OnCard

CARDS, MEMORY = len(os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")), 16 << 30
FOLDER = Path(os.environ["SIMULATED_NPU_FOLDER"])
_IMPORTER = os.getpid()


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return os.getpid() != _IMPORTER


def manual_seed_all(seed):
    pass


def device_count():
    return CARDS


def current_device():
    return Card.current or 0


def get_device_properties(card):
    return SimpleNamespace(name="Simulated910B", total_memory=MEMORY)


def set_device(card):
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize NPU in forked subprocess")
    Card.current = card


def mem_get_info(card):
    return (0 if (FOLDER / f"taken-{card}").exists() else MEMORY), MEMORY


def synchronize():
    pass


def empty_cache():
    pass


def reset_peak_memory_stats():
    pass


def max_memory_reserved():
    return int(os.environ.get("SIMULATED_NPU_PEAK", 0))


class Stream:
    pass


@contextmanager
def stream(other):
    """Another stream goes on while the first is stuck."""
    kept, Card.downloads, Card.is_stuck = (Card.downloads, Card.is_stuck), [], False
    Event.earlier, earlier = [], Event.earlier
    try:
        yield
    finally:
        (Card.downloads, Card.is_stuck), Event.earlier = kept, earlier


class Event:
    """As late as a card may be: it completes only when it is waited for, or asked about again."""

    # The downloads that were launched before the stream's latest event, and have not landed.
    earlier = []  # noqa: RUF012 - one card to a process

    def record(self):
        assert Card.recording is None, "an event in a graph"
        Card.gives_nan |= _order() == "nan"
        Event.earlier += Card.downloads
        self._stream, self._downloads, Card.downloads = Event.earlier, list(Event.earlier), []
        self._is_behind_a_hang, self._was_asked = Card.is_stuck, False

    def query(self):
        is_done, self._was_asked = self._was_asked and not self._is_behind_a_hang, True
        if is_done:
            self.synchronize()
        return is_done

    def synchronize(self):
        if self._is_behind_a_hang:
            threading.Event().wait()
        if (text := _order()) not in (None, "nan", "hang a kernel") and _can_suffer(text):
            (FOLDER / f"fault-{os.getpid()}").unlink()
            _suffer(text)
        for download in self._downloads:
            if self._stream and self._stream[0] is download:
                target, source = self._stream.pop(0)
                target.copy_(source)


def _can_suffer(text):
    """Asking whether KV has left the staging memory allocates nothing."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return "Tried to allocate" not in text or "have_landed" not in callers


def _order():
    file = FOLDER / f"fault-{os.getpid()}"
    return file.read_text() if file.exists() else None


def hang_if_ordered():
    """Called by a kernel in the middle of a layer. The host goes on launching."""
    if _order() == "hang a kernel" and Card.recording is None and not Card.is_stuck:
        Card.is_stuck = True
        Hccl.group.absence(Hccl.group.launched + 1).touch()


def _suffer(text):
    if text == "hang":
        threading.Event().wait()
    elif text == "read back":
        OnCard(torch.ones(1)).item()
    else:
        is_typed = "out of memory" in text and os.environ["SIMULATED_NPU_VERSION"] != "2.7.1"
        raise (torch.OutOfMemoryError if is_typed else RuntimeError)(text)


class NPUGraph:
    """A replay repeats the operations, on the same memory and with the same host values."""

    def __init__(self):
        self.operations = []

    def update(self, cpu_update_input):
        assert self.can_be_updated, "it takes auto_dispatch_capture=True"
        [changes] = cpu_update_input
        for _, _, keywords, _ in self.operations:
            if os.environ.get("SIMULATED_NPU_STALE_GRAPHS") != str(Card.current):
                keywords.update({name: changes[name] for name in changes.keys() & keywords})
        assert self.is_waiting, "the card would idle during an update that came first"
        (FOLDER / f"replayed-{os.getpid()}").touch()
        self._run()

    def replay(self):
        """Its attention waits for the update."""
        self.is_waiting = True
        if not self.can_be_updated:
            self._run()

    def _run(self):
        self.is_waiting = False
        for func, args, keywords, captured in self.operations:
            if Card.is_stuck:
                return
            results = tree_leaves(func(*args, **keywords))
            for old, new in zip(tree_leaves(captured), results, strict=True):
                if old is not new:
                    old.copy_(new)


@contextmanager
def graph(captured, pool=None, auto_dispatch_capture=False):
    if os.environ.get("SIMULATED_NPU_BROKEN_CAPTURE") == str(Card.current):
        raise RuntimeError("the stream cannot be captured, error code is 107027")
    Card.recording, captured.can_be_updated = captured.operations, auto_dispatch_capture
    try:
        yield
    finally:
        Card.recording = None


def graph_pool_handle():
    return (0, 1)


class Hccl(dist.ProcessGroup):
    """Gloo underneath. As in older HCCLs, there is no gather.

    A launch never waits for a rank whose card is stuck: it returns, and this card is stuck too.
    """

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)
        if not rank:
            store.set("name", str(os.getpid()))
        self._name, self.launched, Hccl.group = store.get("name").decode(), 0, self

    def absence(self, number):
        """A file that exists if some card will never arrive at that collective."""
        return FOLDER / f"absent-{self._name}-{number}"

    def _launch(self, start):
        self.launched += 1
        work = None if Card.is_stuck else start()
        while work is not None and not work.is_completed():
            if self.absence(self.launched).exists():
                Card.is_stuck = True
                break
            time.sleep(1e-4)
        if not Card.is_stuck:
            work.wait()
        return SimpleNamespace(wait=lambda: True)

    def allreduce(self, tensors):
        def launch(hosts=_on_host(tensors)):  # noqa: B008 - a graph keeps these very tensors
            self._launch(lambda: self._gloo.allreduce(hosts))
            return []

        if Card.recording is None:
            launch()
        else:
            Card.recording.append((launch, (), {}, []))
        return SimpleNamespace(wait=lambda: True)

    def broadcast(self, tensors):
        return self._launch(lambda: self._gloo.broadcast(_on_host(tensors)))

    def allgather(self, outputs, tensors):
        return self._launch(lambda: self._gloo.allgather([_on_host(outputs[0])], _on_host(tensors)))


def _on_host(tensors):
    assert all(isinstance(each, OnCard) and each.is_contiguous() for each in tensors)
    return [each.host for each in tensors]


Card.on_kernel = hang_if_ordered
