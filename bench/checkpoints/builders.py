"""Small random checkpoints of each family, which transformers writes in the published format.

They keep what is awkward about the real ones: a vision head size of 80, an odd vision MLP width,
more logits than the tokenizer has tokens, and sharded files. Their 8 heads allow tensor parallel
1, 2 and 4, at which their 2 KV heads are replicated, and their MLP is 5 groups of 32 wide.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

Config = dict[str, Any]
_Model = TypeVar("_Model", bound=torch.nn.Module)

VOCAB = 467
_TEXT_TOKENS = 400
SHAPE: Config = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
TOWER: Config = {
    "depth": 3,
    "fullatt_block_indexes": [1],
    "hidden_size": 160,
    "num_heads": 2,
    "intermediate_size": 107,
}

_CORPUS = (
    "The keeper of the lighthouse wrote down every ship that passed, and the weather too.\n\n"
    "You are a helpful assistant. The user asks the system: what is 12 times 2024? It's 24288.\n"
    "这两张图片有什么不同。请用中文回答。图片里写的是什么。"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_NAMES = "endoftext im_start im_end vision_start vision_end image_pad video_pad"
_LLAMA_NAMES = "begin_of_text end_of_text start_header_id end_header_id eot_id"
QWEN_TOKENS = {name: at for at, name in enumerate(_QWEN_NAMES.split(), _TEXT_TOKENS)}
LLAMA_TOKENS = {name: at for at, name in enumerate(_LLAMA_NAMES.split(), _TEXT_TOKENS)}

_QWEN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\nCONTENT<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRING_CONTENT = "{{ '' + message.content }}"
PARTS_CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' or 'image_url' in part %}"
    "<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}"
)
_LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
    "{{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def llama3(
    folder: str | Path, *, dtype: torch.dtype = torch.float32, nested: bool = False, **options: Any
) -> Path:
    """Tied, as Llama 3.2 is. Its rope scaling keeps, blends and divides some frequencies each."""
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 8.0}
    rope |= {"original_max_position_embeddings": 64}
    ends = [LLAMA_TOKENS["end_of_text"], LLAMA_TOKENS["eot_id"]]
    own: Config = {"rope_parameters": rope, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
    own |= {"bos_token_id": LLAMA_TOKENS["begin_of_text"], "eos_token_id": ends}
    config = transformers.LlamaConfig(**SHAPE | own | options)
    _write_llama_tokenizer(folder)
    return write_model(folder, transformers.LlamaForCausalLM, config, dtype, nested)


def qwen2(
    folder: str | Path, *, dtype: torch.dtype = torch.float32, nested: bool = False, **options: Any
) -> Path:
    """Qwen2.5's text models have this architecture too."""
    config = transformers.Qwen2Config(**qwen_text() | options)
    write_qwen_tokenizer(folder, STRING_CONTENT)
    return write_model(folder, transformers.Qwen2ForCausalLM, config, dtype, nested)


def qwen3(
    folder: str | Path, *, dtype: torch.dtype = torch.float32, nested: bool = False, **options: Any
) -> Path:
    """As in the real ones, the heads together are wider than the hidden state."""
    options.setdefault("head_dim", 24)
    config = transformers.Qwen3Config(**qwen_text() | options)
    write_qwen_tokenizer(folder, STRING_CONTENT)
    return write_model(folder, transformers.Qwen3ForCausalLM, config, dtype, nested)


def qwen2_5_vl(
    folder: str | Path,
    *,
    dtype: torch.dtype = torch.float32,
    nested: bool = False,
    renamed: bool = False,
    tower: Config | None = None,
    **options: Any,
) -> Path:
    """`renamed` gives the weights the names that they have in transformers 5's memory."""
    text = qwen_text()
    text["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    text |= options
    config = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=TOWER | {"out_hidden_size": text["hidden_size"]} | (tower or {}),
        image_token_id=QWEN_TOKENS["image_pad"],
        video_token_id=QWEN_TOKENS["video_pad"],
        vision_start_token_id=QWEN_TOKENS["vision_start"],
        vision_end_token_id=QWEN_TOKENS["vision_end"],
    )
    write_qwen_tokenizer(folder, PARTS_CONTENT)
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 3136,
        "max_pixels": 12845056,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    write_json(Path(folder) / "preprocessor_config.json", processor)
    model = transformers.Qwen2_5_VLForConditionalGeneration
    return write_model(folder, model, config, dtype, nested, save_original_format=not renamed)


# Each takes a folder, which it fills and returns. `nested` keeps config.json as transformers 5
# writes it, rather than as the models were published. Other options go to the text config.
FAMILIES: dict[str, Callable[..., Path]] = {
    "llama3": llama3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen2.5-vl": qwen2_5_vl,
}


def randomize(model: _Model) -> _Model:
    """transformers starts biases at zero and norms at one, where a mistake would not show."""
    for parameter in model.parameters():
        scale = 0.3 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
        parameter.data += torch.randn_like(parameter) * scale
    return model


def edit_json(path: Path, **changes: Any) -> None:
    write_json(path, json.loads(path.read_text()) | changes)


def qwen_text() -> Config:
    # A low base, so that a position that is wrong by one shows in every section of M-RoPE.
    rope = {"rope_type": "default", "rope_theta": 100.0}
    ends = {"bos_token_id": QWEN_TOKENS["endoftext"], "eos_token_id": QWEN_TOKENS["im_end"]}
    return SHAPE | ends | {"rope_parameters": rope, "rms_norm_eps": 1e-6}


def write_model(
    folder: str | Path,
    model_class: Any,
    config: object,
    dtype: torch.dtype,
    nested: bool,
    **saving: Any,
) -> Path:
    torch.manual_seed(0)
    model = randomize(model_class(config)).to(dtype)
    model.save_pretrained(folder, max_shard_size="600KB", **saving)
    if not nested:
        path = Path(folder) / "config.json"
        write_json(path, _as_published(json.loads(path.read_text())))
    return Path(folder)


def _as_published(config: Config) -> Config:
    """config.json as transformers 4 wrote it."""
    config = {**config.pop("text_config", {}), **config}
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if "use_sliding_window" in config:
        config["sliding_window"] = 32  # set, but not in use
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if tower := config.get("vision_config"):
        tower["in_chans"] = tower.pop("in_channels")
        del tower["rope_parameters"], tower["model_type"]
        if rope["rope_type"] == "default":
            rope = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    config["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    return config


def write_qwen_tokenizer(folder: str | Path, content: str) -> None:
    tokenizer = train_tokenizer(r"\p{N}", QWEN_TOKENS)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_tokens([AddedToken(f"<{end}tool_call>", normalized=False) for end in ("", "/")])
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "bos_token": None,
        "unk_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "additional_special_tokens": [f"<|{name}|>" for name in list(QWEN_TOKENS)[1:]],
        "chat_template": _QWEN_TEMPLATE.replace("CONTENT", content),
    }
    write_tokenizer(folder, tokenizer, config)


def _write_llama_tokenizer(folder: str | Path) -> None:
    tokenizer, begin = train_tokenizer(r"\p{N}{1,3}", LLAMA_TOKENS), "<|begin_of_text|>"
    tokenizer.model.ignore_merges = True
    first = [(begin, LLAMA_TOKENS["begin_of_text"])]
    tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=False),
            processors.TemplateProcessing(single=f"{begin} $A", special_tokens=first),
        ]
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": begin,
        "eos_token": "<|eot_id|>",
        "clean_up_tokenization_spaces": True,
        "chat_template": _LLAMA_TEMPLATE,
    }
    write_tokenizer(folder, tokenizer, config)


def train_tokenizer(digits: str, special: Iterable[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_TEXT_TOKENS, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == _TEXT_TOKENS
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special])
    return tokenizer


def write_tokenizer(folder: str | Path, tokenizer: Tokenizer, config: Config) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    added = json.loads(tokenizer.to_str())["added_tokens"]
    config["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    write_json(Path(folder) / "tokenizer_config.json", config)


def write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=1))
