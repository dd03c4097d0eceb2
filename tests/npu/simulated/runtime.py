"""`torch.npu` for the simulated card: devices, memory, events, graphs and HCCL."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.npu.simulated.tensors import Card, OnCard

CARDS, MEMORY = 2, 16 << 30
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


class Event:
    """As late as a card may be: it completes only when it is waited for."""

    def record(self):
        assert Card.recording is None, "an event in a graph"
        Card.gives_nan |= _order() == "nan"
        self._downloads, Card.downloads = Card.downloads, []

    def query(self):
        return False

    def synchronize(self):
        if (text := _order()) not in (None, "nan"):
            (FOLDER / f"fault-{os.getpid()}").unlink()
            _suffer(text)
        for target, source in self._downloads:
            target.copy_(source)


def _order():
    file = FOLDER / f"fault-{os.getpid()}"
    return file.read_text() if file.exists() else None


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
        self._run()

    def replay(self):
        """Its attention waits for the update."""
        self.is_waiting = True

    def _run(self):
        self.is_waiting = False
        (FOLDER / f"replayed-{os.getpid()}").touch()
        for func, args, keywords, captured in self.operations:
            results = tree_leaves(func(*args, **keywords))
            for old, new in zip(tree_leaves(captured), results, strict=True):
                if old is not new:
                    old.copy_(new)


@contextmanager
def graph(captured, pool=None, auto_dispatch_capture=False):
    Card.recording, captured.can_be_updated = captured.operations, auto_dispatch_capture
    try:
        yield
    finally:
        Card.recording = None


def graph_pool_handle():
    return (0, 1)


class Hccl(dist.ProcessGroup):
    """Gloo underneath. As in older HCCLs, there is no gather."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)

    def allreduce(self, tensors):
        def launch(hosts=_on_host(tensors)):  # noqa: B008 - a graph keeps these very tensors
            self._gloo.allreduce(hosts).wait()
            return []

        if Card.recording is None:
            launch()
        else:
            Card.recording.append((launch, (), {}, []))
        return SimpleNamespace(wait=lambda: True)

    def allgather(self, outputs, tensors):
        return self._gloo.allgather([_on_host(outputs[0])], _on_host(tensors))


def _on_host(tensors):
    assert all(isinstance(each, OnCard) and each.is_contiguous() for each in tensors)
    return [each.host for each in tensors]
