import pytest

from supervisor.drill.client import Outcome, Rival
from supervisor.drill.questions import Question

CHAT = [{"role": "user", "content": "Hi"}]
# " sat" led its rival by little.
KNOWN = Outcome(
    text="The cat sat down",
    prompt_tokens=9,
    output_tokens=4,
    rivals=[Rival(3, " cat", " dog", 2.0), Rival(7, " sat", " stood", 0.1)],
)


def whole(text, tokens, prompt_tokens=9):
    return Outcome(text=text, prompt_tokens=prompt_tokens, output_tokens=tokens)


@pytest.mark.parametrize(
    ("outcome", "asked", "grade"),
    [
        (whole("The cat sat down", 4), 4, "right"),
        (whole("The cat sat down", 4), 9, "right"),
        (whole("The cat", 2), 2, "right"),
        (whole("The cat\ufffd", 3), 3, "right"),
        (Outcome(text="The", error="actor_hung"), 4, "right"),
        (Outcome(text="The cat"), 4, "right"),
        (whole("The cat stood up", 4), 4, "tied"),
        (whole("The cat flew up", 4), 4, "wrong"),
        (whole("The cat sat up", 4), 4, "wrong"),
        (whole("The dog sat down", 4), 4, "wrong"),
        (Outcome(text="A", error="actor_hung"), 4, "wrong"),
        (whole("The cat", 2), 4, "wrong"),
        (whole("The cat", 4), 4, "wrong"),
        (whole("The cat sat down down", 4), 4, "wrong"),
        (whole("The cat sat down", 4, prompt_tokens=8), 4, "wrong"),
    ],
)
def test_an_answer_may_leave_the_known_one_only_at_a_near_tie(outcome, asked, grade):
    assert Question(CHAT, 4, known=KNOWN).grade(outcome, asked, tie=0.25) == grade


def test_a_tie_in_16_bits_is_none_in_float32():
    question = Question(CHAT, 4, known=KNOWN)
    assert question.grade(whole("The cat stood up", 4), 4, tie=0.001) == "wrong"


def test_each_asking_has_an_image_file_and_a_seed_of_its_own():
    first, second = (Question(CHAT, 4, photo=b"jpeg").body(4) for _ in range(2))
    assert first["messages"] != second["messages"] and first["seed"] != second["seed"]
