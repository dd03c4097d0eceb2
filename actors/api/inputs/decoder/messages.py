"""What the API and a decoder process say to each other.

The API sends a job, with the file in a memfd. The decoder answers with Opened, and then with a
Picture for each Next, so it never runs ahead of the request's memory. Refused ends a job.
"""

import msgspec

from npu.models.resolution import VideoSampling
from npu.multimodal.video import Clip, FrameTimes


class Setup(msgspec.Struct, frozen=True):
    """CPU time, so that a busy host refuses no file that an idle one accepts."""

    # For one page or frame. Past it the kernel ends the process with SIGPROF.
    step_cpu_s: float = 10.0
    # For one file. Past it the kernel ends the process with SIGVTALRM.
    file_cpu_s: float = 100.0
    memory_bytes: int = 2 * 2**30


class PdfJob(msgspec.Struct, frozen=True, tag=True):
    pass


class VideoJob(msgspec.Struct, frozen=True, tag=True):
    sampling: VideoSampling


class FrameListJob(msgspec.Struct, frozen=True, tag=True):
    """The file is a MessagePack list of images, which are a video's frames."""

    sampling: VideoSampling
    times: FrameTimes


class Next(msgspec.Struct, frozen=True, tag=True):
    """False ends the job early."""

    wanted: bool = True


class Opened(msgspec.Struct, frozen=True, tag=True):
    pictures: int
    clip: Clip | None = None  # of a video


class Picture(msgspec.Struct, frozen=True, tag=True):
    png: bytes


class Refused(msgspec.Struct, frozen=True, tag=True):
    words: str


class BadFile(Exception):
    """The file cannot be used. The message is for the client, and follows the field's name."""


Job = PdfJob | VideoJob | FrameListJob
