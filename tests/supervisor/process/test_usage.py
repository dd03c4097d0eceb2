import subprocess
import sys

import pytest

from supervisor.process.linux import UsageMeter
from tests.supervisor.harness import until

ONE_BUSY_THREAD = """
import os, sys, threading
def spin():
    os.sched_setscheduler(0, getattr(os, sys.argv[1]), os.sched_param(0))
    print(flush=True)
    while True:
        pass
threading.Thread(target=spin).start()
threading.Event().wait()
"""


@pytest.mark.parametrize(("policy", "counts"), [("SCHED_OTHER", True), ("SCHED_BATCH", False)])
async def test_a_helper_that_was_put_behind_the_other_threads_excuses_no_stall(policy, counts):
    command = [sys.executable, "-c", ONE_BUSY_THREAD, policy]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:  # noqa: ASYNC220
        try:
            assert process.stdout.readline()
            meter = UsageMeter(process.pid)
            await until(lambda: (meter.measure().cpu_share is not None) == counts)
        finally:
            process.kill()
