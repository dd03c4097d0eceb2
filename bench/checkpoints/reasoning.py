"""A tiny Qwen3 whose template knows reasoning and tools, and a way to teach it what to say."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer

from bench.checkpoints import builders

# Like Qwen3's, it keeps reasoning only after the last user message. `opens_block` makes it end the
# prompt inside the think block, as Qwen3.5's does.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nUse <tool_call> for:"
    "{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content"
    " and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ '' + message.content }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": '
    "{{ dict(call.function.arguments.items()) | tojson }}}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% elif opens_block %}<think>\n{% endif %}{% endif %}"
)


def qwen3(folder: str | Path) -> Path:
    folder = builders.qwen3(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    builders.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def teach(folder: Path, lessons: Sequence[tuple[str, str]], most_steps: int = 300) -> None:
    """Trains the model until greedy decoding goes on from each prompt with its continuation."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    pairs = [[tokenizer.encode(text).ids for text in lesson] for lesson in lessons]
    width = max(len(prompt) + len(reply) for prompt, reply in pairs)
    tokens, labels = torch.zeros(len(pairs), width).long(), torch.full((len(pairs), width), -100)
    for row, (prompt, reply) in enumerate(pairs):
        end = len(prompt) + len(reply)
        tokens[row, :end] = torch.tensor(prompt + reply)
        labels[row, len(prompt) : end] = torch.tensor(reply)
    targets = labels[:, 1:]

    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(most_steps):
        logits = model(tokens).logits[:, :-1][targets >= 0]
        losses = torch.nn.functional.cross_entropy(logits, targets[targets >= 0], reduction="none")
        if losses.max() < 0.3:  # every right token has a probability of about 3/4 or more
            break
        optimizer.zero_grad()
        # The squares make the few hard tokens count more.
        torch.autograd.backward(losses.mean() + losses.square().mean())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    else:
        raise RuntimeError(f"the model has not learned its lessons in {most_steps} steps")
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    model.save_pretrained(folder)
