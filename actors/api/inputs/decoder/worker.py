"""A process that decodes one file at a time for the API, and that may be killed at any moment."""

import io
import os
import signal
from contextlib import closing
from typing import BinaryIO

from actors.api.inputs.decoder.frame_list import read_frame_list
from actors.api.inputs.decoder.messages import (
    BadFile,
    FrameListJob,
    Job,
    Next,
    Opened,
    Picture,
    Refused,
    Setup,
    VideoJob,
)
from actors.api.inputs.decoder.pdf import read_pdf
from actors.api.inputs.decoder.video import read_video
from supervisor.process.auxiliary_main import Owner
from supervisor.process.linux import limit_memory

# A lower priority than the engines', so that a long file slows no stream.
_NICENESS = 5


def serve(api: Owner) -> None:
    setup = api.args(Setup)
    for number in (signal.SIGPROF, signal.SIGVTALRM):
        signal.signal(number, signal.SIG_DFL)
    os.nice(_NICENESS)
    limit_memory(setup.memory_bytes)
    api.ready()
    while True:
        job, (fd,) = api.receive_with_fds(Job)
        signal.setitimer(signal.ITIMER_VIRTUAL, setup.file_cpu_s)
        with open(fd, "rb") as file:
            try:
                _decode(api, setup, job, file)
            except BadFile as error:
                api.send(Refused(str(error)))
            except MemoryError:
                api.send(Refused(f"needs over {setup.memory_bytes >> 20:,} MiB to decode"))
        for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL):
            signal.setitimer(timer, 0)


def _decode(api: Owner, setup: Setup, job: Job, file: BinaryIO) -> None:
    def tick() -> None:
        signal.setitimer(signal.ITIMER_PROF, setup.step_cpu_s)

    tick()
    file.seek(0)
    match job:
        case VideoJob():
            items = read_video(file, job.sampling, tick)
        case FrameListJob():
            items = read_frame_list(file, job.sampling, job.times)
        case _:
            items = read_pdf(file)
    with closing(items):
        for item in items:
            if isinstance(item, Opened):
                api.send(item)
            else:
                item.save(png := io.BytesIO(), "PNG", compress_level=1)
                api.send(Picture(png.getvalue()))
            if not api.receive(Next).wanted:
                return
            tick()
