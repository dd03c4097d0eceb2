"""A small random SmolVLM2, whose tiles of 32 pixels have 4 tokens each."""

from pathlib import Path

import torch
import transformers

from bench.checkpoints import builders
from bench.checkpoints.builders import Config

_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_TOWER: Config = {
    "hidden_size": 36,
    "intermediate_size": 45,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def smolvlm2(folder: str | Path) -> Path:
    """It takes two frames a second, as the Qwen models do."""
    tokenizer = builders.train_tokenizer(r"\p{N}", ["im_start"])
    tiles = (f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
    named = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_special_tokens([*named, *tiles])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    builders.write_tokenizer(folder, tokenizer, settings | {"eos_token": named[-1]})
    ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.token_to_id(named[-1]))
    config = transformers.SmolVLMConfig(
        text_config=builders.SHAPE | ends | {"model_type": "llama"},
        vision_config=_TOWER,
        image_token_id=tokenizer.get_vocab()[named[0]],
        scale_factor=2,
    )
    processor = {
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
        "video_sampling": {"fps": 2, "max_frames": 64},
    }
    builders.write_json(Path(folder) / "preprocessor_config.json", processor)
    model = transformers.SmolVLMForConditionalGeneration
    return builders.write_model(folder, model, config, torch.float32, nested=True)
