"""The choices of one HTTP request. Each has a state of its own, and they fail together."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from actors.api.generation.output import ChoiceOutput
from actors.api.generation.pipeline import Pipeline
from actors.api.inputs.query import Query
from actors.api.inputs.request import Options
from actors.api.inputs.tokenizer.vocabulary import Vocabulary
from actors.api.lifecycle.request_state import RequestState
from actors.api.outputs.delta import Usage
from actors.api.outputs.text_stream import TextStream


class Choices:
    def __init__(
        self,
        requests: Sequence[RequestState],
        queries: Sequence[Query],
        options: Options,
        vocabulary: Vocabulary,
        on_token: Callable[[RequestState, ChoiceOutput], None],
        *,
        continues_prompt: bool,
    ) -> None:
        """`queries` has `options.n` entries for each prompt, in the order of the prompts."""
        self.requests = requests
        self.changed = asyncio.Event()
        self.answers: list[ChoiceOutput] = []
        self._n = options.n
        for index, (state, query) in enumerate(zip(requests, queries, strict=True)):
            state.content_hash = query.content_hash
            text = TextStream(
                vocabulary,
                options.stop,
                include_stop=options.include_stop,
                skip_special_tokens=options.skip_special_tokens,
                continues=continues_prompt,
                think_block=query.prompt.think_block,
                has_tools=query.prompt.has_tools,
            )
            heard, leads = partial(on_token, state), index % options.n == 0
            answer = ChoiceOutput(
                index,
                query,
                text,
                self.changed,
                heard,
                state.memory,
                leads=leads,
                logprobs=options.logprobs,
            )
            self.answers.append(answer)

    async def generate(self, pipeline: Pipeline) -> None:
        """Completes every answer. The first to fail ends the others, and its error is raised."""
        try:
            async with asyncio.TaskGroup() as group:
                for state, answer in zip(self.requests, self.answers, strict=True):
                    group.create_task(self._generate(pipeline, state, answer))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @property
    def unfinished(self) -> bool:
        last = self.answers[-1]  # as a rule the only one
        return last.finish_reason is None or not all(each.finish_reason for each in self.answers)

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        prompts = [answer.query.prompt for answer in self.answers[:: self._n]]
        cached = (state.cached_tokens for state in self.requests[:: self._n])
        lengths = [prompt.length for prompt in prompts]
        reasoning = [n for each in self.answers if (n := each.reasoning_tokens) is not None]
        return Usage(
            prompt_tokens=sum(lengths),
            completion_tokens=sum(len(answer.tokens) for answer in self.answers),
            cached_tokens=sum(map(min, cached, lengths)),
            image_tokens=sum(prompt.image_tokens for prompt in prompts),
            reasoning_tokens=sum(reasoning) if reasoning else None,
        )

    async def _generate(
        self, pipeline: Pipeline, state: RequestState, answer: ChoiceOutput
    ) -> None:
        state.timeline.enter("queue", time.monotonic())
        # A prompt's first choice runs first, so that the others find its work in the caches.
        if not answer.leads:
            first = self.answers[answer.index - answer.index % self._n]
            with state.waiting_here("the first choice of its prompt"):
                await first.begun.wait()
        await pipeline.run(state, answer)
        if answer.query.prompt.check_answer is not None:
            with state.waiting_here("its answer to be checked"):
                await answer.check()
        if len(self.requests) > 1:
            state.waiting_for = "the request's other choices"
