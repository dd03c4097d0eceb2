"""The tokens that were guessed for one sequence, and how its earlier guesses have fared. Pure."""

from collections.abc import Sequence

from actors.engine_core.speculation.estimates import Acceptance

# A request's own record outweighs the engine's after a few guesses, and forgets quickly.
_MEMORY = 24
ENGINE_MEMORY = 512
# In place of a grade: a guess that has not been made yet.
ANY_GRADE = -1


class Guesses:
    """A guess has a grade, which says how sure its source was. Its chance is learnt by grade."""

    def __init__(self, engine: Acceptance) -> None:
        self._engine, self._own = engine, Acceptance(engine.chance, _MEMORY)
        # The position of the first guess.
        self.start = 0
        self.tokens: list[int] = []
        # For each guess: the chance that it is accepted, and all those before it.
        self.chances: list[float] = []
        self._grades: list[int] = []

    def restart(self, tokens: Sequence[int]) -> None:
        """Learns from the tokens that have come, even of a guess that no step has verified."""
        actual = tokens[self.start : self.start + len(self.tokens)]
        for guess, grade, token in zip(self.tokens, self._grades, actual, strict=False):
            for record in (self._own, self._engine):
                record.record(grade, guess == token)
                record.record(ANY_GRADE, guess == token)
            if guess != token:
                break
        self.start, self.tokens, self.chances, self._grades = len(tokens), [], [], []

    def first_chance(self) -> float:
        """That of the next draft's first guess."""
        return self._own.chance(ANY_GRADE)

    def chance_of_next(self, grade: int = ANY_GRADE) -> float:
        return (self.chances[-1] if self.chances else 1) * self._own.chance(grade)

    def add(self, token: int, grade: int) -> None:
        self.chances.append(self.chance_of_next(grade))
        self.tokens.append(token)
        self._grades.append(grade)
