"""Guesses that a sequence goes on as it did after an earlier place with the same tokens. Pure."""

from collections.abc import Sequence

from actors.engine_core.speculation.guesses import ANY_GRADE, Guesses

_LONGEST_MATCH = 16
# By the number of bits in a match's length.
_PRIOR = {1: 0.15, 2: 0.35, 3: 0.6, 4: 0.8, 5: 0.9, ANY_GRADE: 0.5}


def prior(grade: int) -> float:
    return _PRIOR[grade]


class NgramLookup:
    """Holds the tokens as the characters of a string, whose search needs no index to be built."""

    def __init__(self, shortest_match: int) -> None:
        self._shortest = shortest_match
        self._text = ""

    def guess(self, tokens: Sequence[int], guesses: Guesses, most: int, least: float) -> None:
        """Adds up to `most` guesses, and stops after the first whose chance is below `least`."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        source, length = self._longest_match()
        for at in range(source, source + most) if length >= self._shortest else ():
            # A match that reaches the end is a repeating pattern, which goes on in the guesses.
            token = tokens[at] if at < len(tokens) else guesses.tokens[at - len(tokens)]
            guesses.add(token, min(length + at - source, _LONGEST_MATCH).bit_length())
            if guesses.chances[-1] < least:
                break

    def _longest_match(self) -> tuple[int, int]:
        """The end and the length of the latest of the longest earlier copies of the text's end."""
        text = self._text
        end, length = len(text), self._shortest - 1
        while length < max(_LONGEST_MATCH, self._shortest):
            # The latest longer copy ends no later than the one that was found.
            if (start := text.rfind(text[-length - 1 :], 0, min(end, len(text) - 1))) < 0:
                break
            length += 1
            end = start + length
        return end, length
