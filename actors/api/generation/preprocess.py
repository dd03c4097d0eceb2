"""Turns a body into what the pipeline needs: checks, tokenizes, compiles and downloads.

The cheap refusals come first, and nothing slow runs on the event loop.
"""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from actors.api.dialect import Dialect, Response
from actors.api.errors import ApiError, invalid, unsupported
from actors.api.generation.media_files import MediaFiles
from actors.api.inputs.grammar.compiler import GrammarCompiler
from actors.api.inputs.grammar.constraint import Constraint, after_reasoning
from actors.api.inputs.media import MediaFetcher
from actors.api.inputs.messages import RemoteImage, RequestImage
from actors.api.inputs.model_rules import ModelRules, check_tokens
from actors.api.inputs.pages import expand_pages, may_have_pages
from actors.api.inputs.query import Prompt, Query, plan_queries
from actors.api.inputs.request import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Options,
    TokenizeRequest,
    prompt_param,
)
from actors.api.inputs.served_model import ServedModel
from actors.api.inputs.tenancy import cache_scope
from actors.api.inputs.token_rules import token_rules
from actors.api.inputs.tokenizer.chat import ChatTokenizer
from actors.api.inputs.tools.offer import tool_constraint
from actors.api.lifecycle.request_state import RequestState
from actors.api.memory.decoding import DecodingPool
from actors.api.outputs.answer_check import AnswerCheck
from actors.api.outputs.tool_calls import CallParser, call_parser
from actors.args import ApiArgs
from actors.messages import TokenRules
from supervisor.process.auxiliary import Auxiliaries

# Each of these limits is raised to the context length if that is larger.
MAX_BATCH_TOKENS = 1_000_000
MAX_TOKENIZED_TOKENS = 2**18
_LARGE_BYTES = 2**18
_TRUNCATES = b'"truncate_prompt_tokens"'

A = TypeVar("A")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Plan:
    queries: list[Query]
    response: Response
    # Whether an answer goes on from its prompt's text, or is a text of its own.
    continues_prompt: bool


@dataclass(frozen=True, slots=True)
class _Read:
    """The result of decoding a body on a thread."""

    request: ChatRequest | CompletionRequest
    response: Response
    prompts: list[Prompt]
    constraint: Constraint | None


Parser = Callable[[bytes, ModelRules], T]


class Preprocessor:
    """Its coroutines raise ApiError. They run in a request's attempt, whose deadlines end them."""

    def __init__(
        self, args: ApiArgs, tokenizer: ChatTokenizer, rules: ModelRules, auxiliaries: Auxiliaries
    ) -> None:
        self.model = ServedModel(args.names, rules, tokenizer)
        self._tokenizer = tokenizer
        self._args = args
        self._rules = rules
        # Seeds are drawn as requests arrive, before any thread can change their order.
        self._seeds = random.Random(args.api.seed)
        self._grammars = GrammarCompiler(args.model, auxiliaries)
        self._media = MediaFetcher(args.api.allowed_media_hosts, proxy=args.api.media_proxy)
        self._files = MediaFiles(rules, args.max_len, args.api.max_videos, auxiliaries)
        # Large bodies queue among themselves, so that they delay no ordinary request.
        self._pools = {large: DecodingPool() for large in (False, True)}
        self._ids = list(range(rules.vocab))

    async def plan(self, state: RequestState, body: bytes, dialect: Dialect) -> Plan:
        seed = self._seeds.getrandbits(64)
        # A prompt is tokenized in full before it is cut, and the memory for that is taken first.
        most = max(MAX_TOKENIZED_TOKENS if _TRUNCATES in body else 0, self._args.max_len)
        read = await self._decode(state, partial(self._read, dialect, most), body, most)
        request, prompts = read.request, read.prompts
        scope = cache_scope(state.tenant, request.options.cache_salt)
        for prompt in prompts:
            prompt.cache_scope = scope
        if isinstance(request, ChatRequest):
            tool_calls = call_parser(request.tools, self._tokenizer.tool_format)
            await self._constrain(state, prompts, read.constraint, tool_calls)
            await self._add_images(state, prompts[0], request, self._args.max_len)
        else:
            await self._constrain(state, prompts, read.constraint)
        queries = await self._queries(state, prompts, request.options, seed)
        continues = not isinstance(request, ChatRequest) or request.continue_final_message
        return Plan(queries, read.response, continues)

    async def tokenize(
        self, state: RequestState, body: bytes, parse: Parser[TokenizeRequest]
    ) -> tuple[Prompt, bool]:
        """The prompt, which need not fit in the context, and whether to spell its tokens."""
        read = partial(self._read_tokenize, parse)
        request, prompt = await self._decode(state, read, body, MAX_TOKENIZED_TOKENS)
        if isinstance(request.content, ChatRequest):
            most = max(MAX_TOKENIZED_TOKENS, self._args.max_len)
            await self._add_images(state, prompt, request.content, most)
        return prompt, request.return_token_strs

    async def detokenize(
        self, state: RequestState, body: bytes, parse: Parser[DetokenizeRequest]
    ) -> str:
        return await self._decode(state, partial(self._read_detokenize, parse), body)

    def _read(self, dialect: Dialect, max_tokens: int, body: bytes) -> _Read:
        request, response = dialect.read(body, self.model)
        if request.options.truncation is None:
            max_tokens = self._args.max_len
        if isinstance(request, CompletionRequest):
            prompts, constraint = self._text_prompts(request, max_tokens), request.constraint
        else:
            prompts = [prompt := self._chat_prompt(request, max_tokens)]
            for run in prompt.runs:  # a tokenizer may know more tokens than its model
                check_tokens(run, self._rules, request.param)
                self._shared(run)
            prompt.think_block = self._tokenizer.think_block(request, prompt.runs)
            calls = tool_constraint(request.tools, self._tokenizer.tool_format, request.constraint)
            constraint = after_reasoning(calls, prompt.think_block)
        rules = self._token_rules(request.options, constraint)
        for prompt in prompts:
            prompt.token_rules = rules
        return _Read(request, response, prompts, constraint)

    def _token_rules(self, options: Options, constraint: Constraint | None) -> TokenRules | None:
        def encode(word: str) -> list[int]:
            most = self._args.max_len
            return self._tokenizer.encode_text(word, most, "bad_words", add_special_tokens=False)

        rules = token_rules(options, self._rules.vocab, encode)
        if rules is not None and constraint is not None:
            param = "bad_words" if options.bad_words else "allowed_token_ids"
            raise unsupported(param, f"cannot be used together with {constraint.param}")
        return rules

    def _truncated(self, tokens: list[int], options: Options) -> list[int]:
        if options.truncation is None:
            return tokens
        return options.truncation.apply(tokens, options.length, self._args.max_len)

    def _chat_prompt(self, chat: ChatRequest, max_tokens: int) -> Prompt:
        options = chat.options
        scored = options.prompt_logprobs is not None
        if chat.images and (scored or options.truncation):
            param = "prompt_logprobs" if scored else "truncate_prompt_tokens"
            raise unsupported(param, "cannot be used together with images")
        first, *others = self._tokenizer.encode_chat(chat, max_tokens)
        return Prompt(
            [self._truncated(first, options), *others],
            chat.param,
            resolution=chat.resolution,
            has_tools=chat.tools is not None,
            wants_scores=scored,
        )

    def _text_prompts(self, request: CompletionRequest, max_tokens: int) -> list[Prompt]:
        options = request.options
        prompts, total, most = [], 0, max(MAX_BATCH_TOKENS, self._args.max_len)
        for index, sent in enumerate(request.prompts):
            param = prompt_param(index, len(request.prompts))
            if isinstance(sent, str):
                sent = self._tokenizer.encode_text(
                    sent, max_tokens, param, add_special_tokens=request.add_special_tokens
                )
                check_tokens(sent, self._rules, param)
            sent = self._truncated(sent, options)
            if not sent:
                raise invalid(param, "is empty")
            if (total := total + len(sent)) > most:
                raise invalid("prompt", f"has more than {most:,} tokens in all")
            scored = (request.echo and options.logprobs) or options.prompt_logprobs is not None
            prompts.append(Prompt([self._shared(sent)], param, wants_scores=scored))
        return prompts

    def _read_tokenize(
        self, parse: Parser[TokenizeRequest], body: bytes
    ) -> tuple[TokenizeRequest, Prompt]:
        request = parse(body, self._rules)
        self.model.name(request.model)
        content, most = request.content, max(MAX_TOKENIZED_TOKENS, self._args.max_len)
        param = "prompt" if isinstance(content, str) else content.param
        too_long = invalid(param, f"has more than the {most:,} tokens that this route counts")
        try:
            if isinstance(content, str):
                special = request.add_special_tokens
                run = self._tokenizer.encode_text(content, most, param, add_special_tokens=special)
                prompt = Prompt([run], param)
            else:
                prompt = self._chat_prompt(content, most)
        except ApiError as error:
            raise too_long if error.code == "context_length_exceeded" else error from None
        if prompt.length > most:
            raise too_long
        return request, prompt

    def _read_detokenize(self, parse: Parser[DetokenizeRequest], body: bytes) -> str:
        request = parse(body, self._rules)
        self.model.name(request.model)
        return self._tokenizer.vocabulary.decode(request.tokens)

    async def _constrain(
        self,
        state: RequestState,
        prompts: list[Prompt],
        constraint: Constraint | None,
        tool_calls: CallParser | None = None,
    ) -> None:
        if constraint is not None:
            with state.waiting_here("its grammar to compile"):
                scope = prompts[0].cache_scope
                grammar = await self._grammars.compile(constraint, scope, state.tenant)
            validate = partial(self._grammars.validate, tenant=state.tenant)
            check = AnswerCheck.of(constraint, validate, tool_calls)
            for prompt in prompts:
                prompt.grammar, prompt.grammar_param = grammar, constraint.param
                prompt.check_answer = check

    async def _add_images(
        self, state: RequestState, prompt: Prompt, chat: ChatRequest, max_tokens: int
    ) -> None:
        self._files.check(chat)
        messages, prompt.images = chat.messages, await self._download(state, chat)
        if may_have_pages(prompt.images):
            split = partial(expand_pages, messages, max_images=self._rules.max_images)
            messages, prompt.images = await self._off_loop(state, prompt.size, split, prompt.images)
        if any(each.kind != "image" for each in prompt.images):
            messages, prompt.images = await self._files.expand(state, chat, messages, prompt.images)
        if messages is not chat.messages:
            placed = [each for each in prompt.images if not each.continues_video]
            expanded = replace(chat, messages=messages, images=[*placed])
            encode = partial(self._chat_prompt, max_tokens=max_tokens)
            runs = iter((await self._off_loop(state, prompt.size, encode, expanded)).runs)
            prompt.runs = [[] if each.continues_video else next(runs) for each in prompt.images]
            prompt.runs.append(next(runs))

    async def _download(self, state: RequestState, chat: ChatRequest) -> list[RequestImage]:
        urls = [(each.url, each.param) for each in chat.images if isinstance(each, RemoteImage)]
        take = partial(state.memory.take, what="the request's downloads")
        with state.waiting_here("its images to download"):
            downloads = iter(await self._media.fetch(urls, take, state.tenant) if urls else ())
        return [
            RequestImage(next(downloads), each.param, each.low_detail, each.kind)
            if isinstance(each, RemoteImage)
            else each
            for each in chat.images
        ]

    async def _queries(
        self, state: RequestState, prompts: list[Prompt], options: Options, seed: int
    ) -> list[Query]:
        eos_tokens = self._args.model.eos_tokens
        plan = partial(plan_queries, options=options, eos_tokens=eos_tokens, spare_seed=seed)
        if (size := sum(prompt.size for prompt in prompts)) < _LARGE_BYTES:
            return plan(prompts)
        return await self._off_loop(state, size, plan, prompts)

    async def _decode(
        self, state: RequestState, work: Callable[[bytes], T], body: bytes, max_tokens: int = 0
    ) -> T:
        pool, most = self._pools[len(body) >= _LARGE_BYTES], max(max_tokens, self._args.max_len)
        with state.waiting_here("its prompt to be read"):
            return await pool.decode(state.memory, work, body, most)

    def _shared(self, tokens: list[int]) -> list[int]:
        """Interns the token ids in place. A separate int object takes five times the memory."""
        tokens[:] = map(self._ids.__getitem__, tokens)
        return tokens

    async def _off_loop(
        self, state: RequestState, size: int, work: Callable[[A], T], given: A
    ) -> T:
        threads = self._pools[size >= _LARGE_BYTES].threads
        with state.waiting_here("its prompt to be read"):
            return await asyncio.get_running_loop().run_in_executor(threads, work, given)
