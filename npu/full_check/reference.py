"""Rates the server's answers with transformers, which shares no code with Vigil's models.

`python -m npu.full_check.reference KIND DTYPE FOLDER ANSWERS` prints each answer's logprobs.
"""

import io
import json
import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from PIL import Image

from npu.full_check.limits import open_device
from npu.full_check.messages import Answer


class Reference:
    def __init__(self, folder: str, device: torch.device, dtype: str) -> None:
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        # transformers 5 gave the processor that needs no torchvision another name.
        pillow: Any = getattr(transformers, "Qwen2VLImageProcessorPil", None)
        self._processor = (pillow or transformers.Qwen2VLImageProcessor).from_pretrained(folder)
        model: Any = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        self._model, self._device = model.to(device), device

    @torch.no_grad()
    def logprobs(self, answer: Answer) -> list[float]:
        """The logprobs of the answer's tokens, from one pass over the prompt and the answer."""
        parts = [{"type": "image"}] if answer.image else []
        chat = [{"role": "user", "content": [*parts, {"type": "text", "text": answer.text}]}]
        prompt = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False
        )
        inputs, pad = {}, self._model.config.image_token_id
        if answer.image:
            inputs = dict(
                self._processor(Image.open(io.BytesIO(answer.image)), return_tensors="pt")
            )
            at = prompt.index(pad)
            prompt[at : at + 1] = [pad] * (int(inputs["image_grid_thw"].prod()) // 4)
        inputs["input_ids"] = torch.tensor([prompt + answer.tokens[:-1]])
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == pad).int()
        placed = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        logits = self._model(**placed, logits_to_keep=len(answer.tokens)).logits[0]
        rows = logits.float().log_softmax(dim=1).cpu()
        return [float(row[token]) for row, token in zip(rows, answer.tokens, strict=True)]


if __name__ == "__main__":
    kind, dtype, folder, file = sys.argv[1:]
    reference = Reference(folder, open_device(kind), dtype)
    answers = msgspec.json.decode(Path(file).read_bytes(), type=list[Answer])
    print(json.dumps([reference.logprobs(answer) for answer in answers]))
