from npu.runner.progress import MARKS_AHEAD, EventPace


class Device:
    """It gets on only while it is waited for, unless a test moves `done`."""

    def __init__(self):
        self.launched = self.done = 0
        self.ticks = []
        self.pace = EventPace(self.ticks.append, lambda: Event(self))


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.number = self.device.launched = self.device.launched + 1

    def query(self):
        return self.device.done >= self.number

    def synchronize(self):
        self.device.done = max(self.device.done, self.number)


def test_launches_run_a_few_marks_ahead_so_the_device_is_neither_flooded_nor_idle():
    device = Device()
    for layer in range(20):
        device.pace.mark(layer)
        assert device.launched - device.done == min(layer + 1, MARKS_AHEAD)
        assert device.ticks == list(range(device.done))
    device.pace.finish("end")
    assert device.ticks == [*range(20), "end"]


def test_what_has_completed_ticks_at_the_next_mark():
    device = Device()
    device.pace.mark("a")
    device.pace.mark("b")
    device.done = 2
    device.pace.mark("c")
    assert (device.ticks, device.done) == (["a", "b"], 2)


def test_an_event_that_has_completed_is_not_waited_for():
    """On torch_npu 2.7.1 that wait would drain the launch queue."""
    device, waits = Device(), []
    device.pace.wait, device.done = waits.append, 100
    for layer in range(20):
        device.pace.mark(layer)
    device.pace.finish("end")
    assert (len(device.ticks), waits) == (21, [])
