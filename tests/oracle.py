"""What transformers makes of a checkpoint from `bench.checkpoints.builders`, in float32."""

import functools
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil


def noise(width, height, seed=0):
    samples = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(samples)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Oracle:
    def __init__(self, folder, **processor_options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._folder, self._options = folder, processor_options
        sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        auto = "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"
        self.model = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32)

    @functools.cached_property
    def processor(self):
        return Qwen2VLImageProcessorPil.from_pretrained(self._folder, **self._options)

    def prompt(self, text, images=()):
        """The tokens of one user message, whose images come first."""
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        chat = [{"role": "user", "content": parts if images else text}]
        tokens = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        if not images:
            return tokens
        # As Qwen2_5_VLProcessor does, which cannot be loaded without torchvision.
        rows = iter((self._pixels(images)["image_grid_thw"].prod(1) // 4).tolist())
        pad = self.model.config.image_token_id
        return [each for token in tokens for each in [token] * (next(rows) if token == pad else 1)]

    def video_prompt(self, text, images, frames, fps):
        """As `prompt`, with a video before the images, of which all `frames` are sampled."""
        config, tokens = self.model.config, self.prompt(text, [frames[0], *images])
        first = tokens.index(config.image_token_id)
        end = tokens.index(config.vision_end_token_id)
        tokens[first:end] = [config.video_token_id] * ((end - first) * len(frames) // 2)
        return tokens

    @torch.no_grad()
    def logprobs(self, tokens, images=()):
        """[tokens, vocabulary]: what follows each token, from one pass over them all."""
        inputs = {"input_ids": torch.tensor([tokens])}
        if images:
            in_image = inputs["input_ids"] == self.model.config.image_token_id
            inputs |= self._pixels(images) | {"mm_token_type_ids": in_image.int()}
        return self.model(**inputs).logits[0].log_softmax(-1)

    @torch.no_grad()
    def video_logprobs(self, tokens, images, frames, sampled_fps):
        """As `logprobs`, for tokens with one video. Its frames are resized as images are."""
        ids, config = torch.tensor([tokens]), self.model.config
        as_images = self._pixels(frames)
        # An image fills both frames of its patches, so each pair takes one from each.
        patches = as_images["pixel_values"].view(len(frames) // 2, 2, -1, 3, 2, 14 * 14)
        return (
            self.model(
                input_ids=ids,
                mm_token_type_ids=(ids == config.image_token_id)
                + 2 * (ids == config.video_token_id),
                pixel_values_videos=patches[..., 0, :].permute(0, 2, 3, 1, 4).reshape(-1, 1176),
                video_grid_thw=as_images["image_grid_thw"][:1] * torch.tensor([len(patches), 1, 1]),
                second_per_grid_ts=torch.tensor([2 / sampled_fps]),
                **self._pixels(images),
            )
            .logits[0]
            .log_softmax(-1)
        )

    @torch.no_grad()
    def embeddings(self, image):
        pixels = self._pixels([image])
        tower = self.model.model.visual
        seen = tower(pixels["pixel_values"], pixels["image_grid_thw"])
        return torch.cat([seen.pooler_output, *getattr(seen, "deepstack_features", ())], dim=1)

    def _pixels(self, images):
        # Left to guess, it takes a height of 1 or 3 for the channels.
        form = {"input_data_format": "channels_last"}
        return dict(
            self.processor([np.array(each) for each in images], return_tensors="pt", **form)
        )
