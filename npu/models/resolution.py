"""From an image to the tokens that stand for it, and to the pixels that a tower sees."""

from npu.models.idefics3.tiling import Tiling
from npu.models.idefics3.video import SmolVideo
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.models.qwen2_5_vl.video import FramePair, QwenVideo
from npu.models.qwen3_vl.video import Qwen3Video

# The resolution at which a family sees an image. A request may narrow the model's.
Resolution = Tiling | PixelBounds
# How the tower is to see one picture, which is an image or a part of a video.
Framing = Resolution | FramePair
# Which frames of a video a family sees, at what size, and among what text.
VideoSampling = SmolVideo | QwenVideo | Qwen3Video
