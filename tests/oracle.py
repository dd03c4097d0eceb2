"""What transformers makes of a checkpoint from `bench.checkpoints.builders`, in float32."""

import functools
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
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
        pair = [config.video_token_id] * (len(self._frames(frames[:1])["pixel_values"]) // 4)
        if not self._has_time_stamps:
            return tokens[:first] + pair * (len(frames) // 2) + tokens[end:]
        video = []
        for index in range(0, len(frames), 2):
            video += self.tokenizer.encode(f"<{(index + 0.5) / fps:.1f} seconds>")
            video += [config.vision_start_token_id, *pair, config.vision_end_token_id]
        return tokens[: first - 1] + video + tokens[end + 1 :]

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
        as_images, area = self._frames(frames), config.vision_config.patch_size**2
        # An image fills both frames of its patches, so each pair takes one from each.
        patches = as_images["pixel_values"].view(len(frames) // 2, 2, -1, 3, 2, area)
        times = {"second_per_grid_ts": torch.tensor([2 / sampled_fps])}
        return (
            self.model(
                input_ids=ids,
                mm_token_type_ids=(ids == config.image_token_id)
                + 2 * (ids == config.video_token_id),
                pixel_values_videos=patches[..., 0, :].permute(0, 2, 3, 1, 4).reshape(-1, 6 * area),
                video_grid_thw=as_images["image_grid_thw"][:1] * torch.tensor([len(patches), 1, 1]),
                **({} if self._has_time_stamps else times),
                **(self._pixels(images) if images else {}),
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

    @property
    def _has_time_stamps(self):
        return self.model.config.model_type != "qwen2_5_vl"

    def _frames(self, frames):
        """No family's lower bound for a video enlarges the tests' frames."""
        return self._pixels(frames, size={"shortest_edge": 3136, "longest_edge": 2**24})

    def _pixels(self, images, **options):
        # Left to guess, it takes a height of 1 or 3 for the channels.
        form = {"input_data_format": "channels_last", **options}
        return dict(
            self.processor([np.array(each) for each in images], return_tensors="pt", **form)
        )


class SmolOracle(Oracle):
    """SmolVLM2's own processor needs torchvision, and Idefics3's treats images in the same way."""

    @functools.cached_property
    def processor(self):
        images = Idefics3ImageProcessorPil.from_pretrained(self._folder)
        return transformers.Idefics3Processor(images, self.tokenizer, image_seq_len=4)

    def prompt(self, text, images=(), video=""):
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        chat = [
            {"role": "user", "content": [{"type": "text", "text": "VIDEO"}] * bool(video) + parts}
        ]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        tokens = self.processor(text=text, images=[list(images)] if images else None).input_ids[0]
        return self.tokenizer.encode(self.tokenizer.decode(tokens).replace("VIDEO", video))

    def video_prompt(self, text, images, frames, fps):
        """tests/npu/models/test_video.py checks these words against transformers' own."""
        count, seconds = {8: "eight"}[len(frames)], int(len(frames) / fps)
        video = f"You are provided the following series of {count} frames from a "
        video += f"0:00:{seconds:02} [H:MM:SS] video.\n"
        tile = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
        video += "".join(f"\nFrame from 00:{int(i / fps):02}:{tile}" for i in range(len(frames)))
        return self.prompt(text, images, video + "\n\n")

    def logprobs(self, tokens, images=()):
        return self.video_logprobs(tokens, images, (), None)

    @torch.no_grad()
    def video_logprobs(self, tokens, images, frames, sampled_fps):
        process = functools.partial(self.processor.image_processor, return_tensors="pt")
        tiles = [process([[each]], do_image_splitting=False).pixel_values for each in frames]
        tiles += [process([[each]]).pixel_values for each in images]
        pixels = torch.cat(tiles, dim=1) if tiles else None
        return self.model(torch.tensor([tokens]), pixel_values=pixels).logits[0].log_softmax(-1)
