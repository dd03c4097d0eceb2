"""A tiny Qwen2.5-VL that plays its part in an agent's loop, whatever the agent's prompt says.

Its next token depends only on the last one, so the last token of a prompt decides the whole answer.
The chat template chooses that token by what it finds in the conversation.
"""

import json
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer

from bench.checkpoints import builders

THOUGHT = "I should use the tool."
ANSWER = ("The tool", " has spoken.")
SEEN = "That is a picture."
GREETING = "Hello there."

# The model answers a tool's result only if that has the id of the call before it.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nUse <tool_call> for: {{ tools | tojson }}<|im_end|>\n"
    "{% endif %}{% set seen = namespace(call=none, cue='<|greet|>') %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('The system message must come first') }}{% endif %}"
    "{% if message.role == 'user' and seen.cue != '<|answer|>' %}"
    "{% set seen.cue = '<|call|>' if tools else '<|greet|>' %}{% endif %}"
    "{% if message.tool_call_id and message.tool_call_id == seen.call %}"
    "{% set seen.cue = '<|answer|>' %}{% endif %}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% set seen.cue = '<|look|>' %}"
    "{% else %}{{ part.text }}{% endif %}"
    "{% if part.text == 'Count' %}{% set seen.cue = '<|count|>' %}{% endif %}{% endfor %}"
    "{% for call in message.tool_calls or [] %}{% set seen.call = call.id %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ seen.cue }}{% endif %}"
)


def agent(folder: str | Path, tool: str, arguments: dict[str, object]) -> Path:
    """Writes a model that calls `tool` if it has tools, and counts for ever if told to "Count"."""
    folder = builders.qwen2_5_vl(folder, max_position_embeddings=2**17)
    written, end = json.dumps(arguments), "<|im_end|>"
    call = [f'\n{{"name": "{tool}", "arguments": {written[:5]}', f"{written[5:]}}}\n"]
    scripts = [
        ["<|call|>", "<think>", THOUGHT, "</think>", "<tool_call>", *call, "</tool_call>", end],
        ["<|answer|>", *ANSWER, end],
        ["<|look|>", SEEN, end],
        ["<|greet|>", GREETING, end],
        ["<|count|>", " tick", " tock", " tick"],
    ]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = dict.fromkeys(word for script in scripts for word in script if word != end)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.save(str(folder / "tokenizer.json"))
    builders.edit_json(folder / "tokenizer_config.json", chat_template=_TEMPLATE)
    vocabulary = tokenizer.get_vocab()
    ids = [[vocabulary[word] for word in script] for script in scripts]
    _teach_successors(folder, [pair for script in ids for pair in pairwise(script)])
    return folder


def _teach_successors(folder: Path, pairs: list[tuple[int, int]]) -> None:
    """Silences the layers, and fits the head to the embeddings by least squares."""
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(folder)
    text = model.model.language_model
    with torch.no_grad():
        for layer in text.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        tokens, successors = torch.tensor(pairs).T
        logits = 50.0 * torch.nn.functional.one_hot(successors, builders.VOCAB)
        hidden = text.norm(text.embed_tokens(tokens))
        model.lm_head.weight.copy_((torch.linalg.pinv(hidden) @ logits).T)
    config = (folder / "config.json").read_text()
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(config)
