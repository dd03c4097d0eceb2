"""Records what transformers makes of videos, since its video processors need torchvision.

In an environment of its own that has the project, torchvision 0.27 or later, and num2words:

    python -m tests.video_oracle
"""

import hashlib
import io
import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw

from actors.api.inputs.decoder.pdf import read_pdf
from tests.actors.api.inputs.decoder.files import pdf, text_page
from tests.actors.api.inputs.decoder.videos import video

RECORD = Path(__file__).with_suffix(".json")
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# (frames, frames per second)
CLIPS = list(itertools.product((2, 7, 75, 301, 1999, 18_000, 111_111), (1, 12.5, 30_000 / 1001)))
# (width, height, frames, tokens of context)
SIZES = [(1920, 1080, 20, 32768), (1080, 1920, 768, 32768), (853, 481, 60, 4096), (33, 17, 4, 999)]
# (width, height, frames, cap_pixels_per_frame)
QWEN3_SIZES = list(itertools.product((1920, 853, 33), (1080, 481, 17), (2, 7, 768), (False, True)))
VIDEO_QUESTION, PDF_QUESTION = "What colour is the ball?", "What is written on each page?"
TOKENS = 16


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def ball_video():
    """Three seconds, stored without loss so that every encoder gives the same pixels."""
    frames = []
    for index in range(30):
        frame = Image.new("RGB", (427, 241), "white")
        ImageDraw.Draw(frame).ellipse((10 * index, 70, 10 * index + 100, 170), "red")
        frames.append(np.asarray(frame))
    return video(frames, 10, codec="libx264rgb", pix_fmt="rgb24", qp="0")


def two_pages():
    return pdf(text_page("APPLE", 130), text_page("RIVER", 130))


def _smol_clip(processor, metadata):
    metadata.frames_indices = processor.video_processor.sample_frames(metadata).tolist()
    text = processor.replace_video_token({"video_metadata": [metadata]}, 0)
    tile = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    return digest([metadata.frames_indices, text.replace(tile, "<image>")])


def _qwen_clip(processor, metadata):
    import torch

    metadata.frames_indices = processor.sample_frames(metadata, fps=2).tolist()
    # As Qwen2_5_VLProcessor and the model's get_rope_index do, at 2 tokens a second.
    interval = 2 * torch.tensor([2 / metadata.sampled_fps])[0]
    times = (torch.arange(len(metadata.frames_indices) // 2) * interval).long()
    return digest([metadata.frames_indices, times.tolist()])


def _qwen_size(processor, width, height, frames, context):
    import torch
    from transformers.image_processing_backends import TorchvisionBackend
    from transformers.image_utils import SizeDict

    bounds = SizeDict(shortest_edge=3136, longest_edge=768 * 28 * 28)
    # A view that takes no memory, with the size that the processor reads.
    blank = torch.zeros(1, dtype=torch.uint8).expand(1, frames, 3, height, width)
    cap = {"cap_pixels_per_frame": True, "max_video_tokens": min(context, 24_576)}
    with mock.patch.object(TorchvisionBackend, "resize", lambda _, size, **others: size):
        size = processor.resize(blank, bounds, 3, 28, **cap)
    return [size.width, size.height]


def _qwen3_clip(processor, metadata):
    import torch

    metadata.frames_indices = processor.video_processor.sample_frames(metadata).tolist()
    indices = list(metadata.frames_indices)
    grid = torch.tensor([[-(-len(indices) // 2), 2, 2]])
    text = processor.replace_video_token({"video_metadata": [metadata], "video_grid_thw": grid}, 0)
    return digest([indices, text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<pair>")])


def _qwen3_size(processor, width, height, frames, cap):
    import torch
    from transformers.image_processing_backends import TorchvisionBackend

    blank = torch.zeros(1, dtype=torch.uint8).expand(1, frames, 3, height, width)
    with mock.patch.object(TorchvisionBackend, "resize", lambda _, size, **others: size):
        size = processor.resize(blank, processor.size, 3, 32, 2, cap_pixels_per_frame=cap)
    return [size.width, size.height]


def _answer(processor, model, content, **options):
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    result = model.generate(
        **inputs, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs.input_ids[0].tolist()
    return {
        "prompt": digest(prompt),
        "text": processor.decode(result.sequences[0, len(prompt) :], skip_special_tokens=True),
        "logprobs": [round(each.log_softmax(-1).max().item(), 5) for each in result.logits],
    }


def main():
    import torch
    import torchvision
    import transformers
    from transformers.video_utils import VideoMetadata, load_video

    from bench.checkpoints.qwen3_vl import qwen3_vl

    def clips():
        return [VideoMetadata(count, fps, duration=count / fps) for count, fps in CLIPS]

    smol = transformers.AutoProcessor.from_pretrained(SMOLVLM2)
    qwen = transformers.Qwen2VLVideoProcessor()
    with tempfile.TemporaryDirectory() as folder:
        qwen3 = transformers.AutoProcessor.from_pretrained(qwen3_vl(folder))
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        Path(file.name).write_bytes(ball_video())
        frames, metadata = load_video(file.name, backend="pyav")
    content = [{"type": "video", "video": frames}, {"type": "text", "text": VIDEO_QUESTION}]
    seen = _answer(smol, model, content, do_sample_frames=True, video_metadata=[metadata])
    smol.image_processor = transformers.AutoImageProcessor.from_pretrained(
        SMOLVLM2, backend="pil", size={"longest_edge": 512}
    )
    _, *pages = read_pdf(io.BytesIO(two_pages()))
    content = [{"type": "image", "image": page} for page in pages]
    record = {
        "versions": {each.__name__: each.__version__ for each in (transformers, torchvision)},
        "smol_clips": [_smol_clip(smol, each) for each in clips()],
        "qwen_clips": [_qwen_clip(qwen, each) for each in clips()],
        "qwen_sizes": [_qwen_size(qwen, *each) for each in SIZES],
        "qwen3_clips": [_qwen3_clip(qwen3, each) for each in clips()],
        "qwen3_sizes": [_qwen3_size(qwen3.video_processor, *each) for each in QWEN3_SIZES],
        "video": seen,
        "pdf": _answer(smol, model, [*content, {"type": "text", "text": PDF_QUESTION}]),
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
