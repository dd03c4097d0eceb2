"""The real models against transformers in float32."""

import textwrap

import torch
from PIL import Image, ImageDraw
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from npu.batch import Chunk, Sampling
from npu.config.spec import read_spec
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from tests.npu.images import embeddings_of

PROSE = """\
The lighthouse stands on a rock two miles from the harbour, and for a century it was kept by three \
men at a time. They climbed the stairs every four hours to wind the clockwork that turned the \
lens, trimmed the wicks, and wrote the weather in a book. Supplies came by boat once a fortnight, \
if the sea allowed it. In the winter of the great storm nothing came for seven weeks, and the \
keepers lived on biscuit and on the birds that struck the glass at night.

Electricity arrived after the war, first from a diesel generator and later through a cable from \
the mainland. The clockwork was taken to a museum, where children are now allowed to turn its \
handle. A radio beacon was added, then a radar reflector, and at last a small computer that \
telephones an engineer whenever a lamp fails. The last keeper locked the door on a Tuesday in \
March and took the book with him.

Ships no longer need the light, since they know their position from satellites to within a few \
metres. Yet the fishermen still look for it when they come home in the dark, and they complained \
so loudly when the authority proposed to switch it off that the plan was dropped. They say that a \
screen can be wrong without telling you, while a light on a rock is either there or it is not. \
Visitors can land in summer, at low tide, and climb the one hundred and twelve steps to the top.
"""
POSITIONS = 300
DECODED = 40  # the first are taken one step at a time, and the rest in batches


def teacher_force(spec, tokens, embeddings=()):
    """The greedy draw after each of the last POSITIONS tokens."""
    runner = LanguageRunner(spec, num_blocks=64, tick=len)
    runner.warm_up()
    first = len(tokens) - POSITIONS
    runner.step([Chunk(tokens[:first], 0, range(64), None, embeddings)])
    chunks = [Chunk([tokens[at]], at, range(64), Sampling()) for at in range(first, len(tokens))]
    steps = [chunks[at : at + 1] for at in range(DECODED)]
    steps += [chunks[at : at + 20] for at in range(DECODED, POSITIONS, 20)]
    return [draw for step in steps for draw in runner.step(step)]


def assert_agrees(draws, logits, dtype):
    best = logits[0, -POSITIONS:].log_softmax(-1).max(-1)
    same = torch.tensor([draw.token for draw in draws]) == best.indices
    error = (torch.tensor([draw.logprob for draw in draws]) - best.values).abs().max()
    print(f"{dtype}: {same.sum()} of {POSITIONS} tokens agree, logprobs within {error:.1e}")
    if dtype == "float32":
        assert same.all()
        assert error < 1e-3
    else:
        assert same.sum() >= 0.97 * POSITIONS


@torch.no_grad()
def test_smollm_agrees_with_transformers(smollm):
    chat = [{"role": "user", "content": "Tell me about a lighthouse."}]
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(prompt + PROSE).input_ids
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    logits = model(torch.tensor([tokens])).logits
    for dtype in ("float32", "auto"):
        assert_agrees(teacher_force(read_spec(smollm, dtype), tokens), logits, dtype)


@torch.no_grad()
def test_smolvlm_agrees_with_transformers(smolvlm):
    image = Image.linear_gradient("L").resize((640, 400)).convert("RGB")
    ImageDraw.Draw(image).text((20, 20), textwrap.fill(PROSE[:200], 36), "orange", font_size=32)
    options = {"size": {"longest_edge": 512}}
    prompt = f"<|im_start|>User:<image>What does it say?<end_of_utterance>\nAssistant: {PROSE}"
    processor = AutoProcessor.from_pretrained(smolvlm, **options)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    logits, tokens = model(**inputs).logits, inputs.input_ids[0].tolist()
    for dtype in ("float32", "auto"):
        spec = read_spec(smolvlm, dtype, options)
        vision = VisionRunner(spec, tick=len)
        vision.warm_up()
        embeddings = [(tokens.index(spec.vision.image_token), embeddings_of(vision, image))]
        assert_agrees(teacher_force(spec, tokens, embeddings), logits, dtype)
