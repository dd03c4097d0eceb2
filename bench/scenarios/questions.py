"""Questions about the text in an image, each with its true answer."""

import base64
import csv
import io
import mimetypes
import random
import re
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from supervisor.drill.client import LoadError
from supervisor.drill.prompts import WORDS, Chat

_PAPERS = ("white", "lightyellow", "lightblue", "pink", "lightgreen")


@dataclass(frozen=True)
class Question:
    image: bytes
    media_type: str
    text: str
    truth: str

    def messages(self) -> Chat:
        """The question as messages that miss every cache, thanks to extra bytes after the image."""
        encoded = base64.b64encode(self.image + random.randbytes(16)).decode()
        url = f"data:{self.media_type};base64,{encoded}"
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}]

    def is_answered_by(self, answer: str) -> bool:
        """Whether `answer` contains the truth as whole words, ignoring case and punctuation."""
        return _plain(self.truth) in _plain(answer)


def sign(words: str, paper: str = "white") -> bytes:
    """A PNG of the words."""
    image = Image.new("RGB", (336, 168), paper)
    ImageDraw.Draw(image).text((168, 84), words, "black", anchor="mm", font_size=44)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def about_signs(count: int) -> list[Question]:
    """Questions that are the same in every run. No two have the same answer."""
    draw = random.Random(0)
    truths = [f"{draw.choice(WORDS).upper()} {100 + number}" for number in range(count)]
    text = "What is written in the image? Answer with the text only."
    return [
        Question(sign(truth, draw.choice(_PAPERS)), "image/png", text, truth) for truth in truths
    ]


def about_photos(folder: Path) -> list[Question]:
    """Reads the folder's questions.csv, which has the columns file, question and answer."""
    try:
        with (folder / "questions.csv").open(newline="", encoding="utf-8-sig") as file:
            return [
                Question(
                    (folder / row["file"]).read_bytes(),
                    mimetypes.guess_type(row["file"])[0] or "image/jpeg",
                    row["question"],
                    row["answer"],
                )
                for row in csv.DictReader(file, restval="")
            ]
    except OSError as error:
        raise LoadError(f"cannot read the photos: {error}") from None
    except KeyError as error:
        raise LoadError(f"{folder / 'questions.csv'} has no column {error}") from None


def _plain(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])
