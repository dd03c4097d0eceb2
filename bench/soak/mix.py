"""The questions of a soak: short and long, with and without an image or a shared prefix."""

import random

from supervisor.drill.prompts import Prompts, made_up_photo
from supervisor.drill.questions import Question

_WORDS = (16, 48, 120, 300)
_TOKENS = 24
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}
# These options give the same answer under load only in float32.
_VARIED: tuple[dict[str, object], ...] = (
    {},
    {"temperature": 0.8, "seed": 7},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"structured_outputs": {"json": _CITY}, "ignore_eos": False},
    {},
)


def make_questions(count: int, *, varied: bool = False) -> list[Question]:
    """Every fourth question has an image. With `varied`, some are sampled, penalised or guided."""
    prompts, questions = Prompts(), []
    shared = prompts.messages(128)[0]
    for number in range(count):
        chat = prompts.messages(_WORDS[number // 4 % len(_WORDS)])
        if number % 3 == 0:
            chat[0] = shared
        photo = made_up_photo() if number % 4 == 0 else None
        options = _VARIED[number % len(_VARIED)] if varied else {}
        questions.append(Question(chat, _TOKENS, photo, options))
    random.shuffle(questions)
    return questions
