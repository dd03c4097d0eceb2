"""What a run of the speed benchmark has at hand: its servers, its peers and its prompts."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from bench.speed.limits import Limits, measure_limits
from bench.speed.side import Side
from npu.config.hub import locate
from npu.config.spec import ModelSpec, read_spec
from supervisor.drill.prompts import Chat, Prompts, made_up_photo
from supervisor.drill.server import ONE_TILE, Server

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # served at one tile an image
OURS = "Vigil"
_WORDS_BESIDE_AN_IMAGE = 8


@dataclass
class Stage:
    rounds: int
    settings: Sequence[str]
    text_peers: Sequence[Side]
    int8_peers: Sequence[Side]
    vision_peers: Sequence[Side]
    servers: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def limits(self) -> Limits:
        return measure_limits()

    @cached_property
    def text(self) -> tuple[Server, Side]:
        """The default tree on the text model. It stays up for all the rows that need it."""
        return self.servers.enter_context(self.serve(TEXT_MODEL))

    @cached_property
    def vision(self) -> tuple[Server, Side]:
        server, side = self.servers.enter_context(self.serve(VISION_MODEL))
        asyncio.run(side.first_token_s(self.images(1)()))
        return server, side

    @contextmanager
    def serve(
        self, model: str, *settings: str, module: str = "supervisor"
    ) -> Iterator[tuple[Server, Side]]:
        settings = f"model.name={model}", *self.settings, *settings
        with Server(*settings, conf=ONE_TILE, module=module) as server:
            side = Side(OURS, server.url)
            asyncio.run(side.greet())
            yield server, side

    @staticmethod
    def texts(side: Side, count: int, tokens: int) -> Callable[[], list[Chat]]:
        prompts = Prompts()
        return lambda: [prompts.messages(tokens - side.template_tokens) for _ in range(count)]

    @staticmethod
    def images(count: int) -> Callable[[], list[Chat]]:
        prompts = Prompts([made_up_photo()])
        return lambda: [prompts.messages(_WORDS_BESIDE_AN_IMAGE) for _ in range(count)]

    @staticmethod
    def spec(model: str) -> ModelSpec:
        return read_spec(locate(model), "auto")
