"""The forward passes of a model that has an MTP head, and of that head.

The head's KV is one more layer of the model's cache. Its entry at a position is made of that
position's token and of the hidden state before it. So the step that computes a token also writes
its entry, and the hand-over, the prefix cache and the keeper treat it as any other layer's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.batch import Batch, Steps
from npu.distributed.ranks import Ranks
from npu.models.decoder import Decoder
from npu.models.mtp import MtpHead
from npu.runner.attention_metadata import SlotSpans
from npu.runner.forward import Forward
from npu.runner.graphs import StepInputs
from npu.runner.kv_cache import Allocate
from npu.runner.mtp.hidden_states import HiddenStates


class ForwardWithMtp(Forward):
    """The model's own pass. `draft` is the head's."""

    def __init__(
        self,
        head: MtpHead,
        model: Decoder,
        backend: Backend,
        ranks: Ranks,
        num_blocks: int,
        steps: Steps,
        allocate: Allocate,
    ) -> None:
        super().__init__(model, backend, ranks, num_blocks, steps, allocate)
        self._head, self._drops_rows = head, False
        self._hidden = HiddenStates(steps.max_sequences, model.text.hidden, backend)
        # A card can hold few graphs, and one layer takes few launches.
        eager = replace(steps, graphs=False)
        self.draft = DraftForward(head, backend, ranks, num_blocks, eager, self._hidden)
        self.draft.layers = self.layers[-1:]

    def _fill(
        self, inputs: StepInputs, batch: Batch, spans: SlotSpans, tokens: Tensor
    ) -> StepInputs:
        inputs = super()._fill(inputs, batch, spans, tokens)
        self._embeddings = inputs.x.clone()
        return inputs

    def _after_layers(self, batch: Batch, inputs: StepInputs, x: Tensor) -> None:
        """Writes the head's KV, which needs neither its attention nor any collective."""
        for state in batch.assigned:
            self._hidden.forget(state.slot)
        spans, hidden = self._tables.spans(batch), x * self._head.model_norm
        lengths = spans.ends - spans.starts
        first_rows = self._backend.upload(torch.from_numpy(lengths.cumsum() - lengths))
        before = torch.zeros_like(self._embeddings)  # it also has the rows that pad a graph
        if len(x) > len(lengths):
            before[1 : len(x)].copy_(hidden[:-1])
        before.index_copy_(0, first_rows, self._hidden.before(spans))
        self._hidden.keep(spans, hidden)
        joined = self._head.join(self._embeddings, before)
        self._head.transformer.fill_cache(joined, self.layers[-1], inputs.metadata, inputs.rotary)


class DraftForward(Forward):
    """Takes one token of each sequence. The head's own hidden state stands in for the model's.

    It writes KV only beyond the tokens that the model has computed, where the model's next step
    overwrites it.
    """

    def __init__(
        self,
        head: MtpHead,
        backend: Backend,
        ranks: Ranks,
        num_blocks: int,
        steps: Steps,
        hidden: HiddenStates,
    ) -> None:
        super().__init__(head, backend, ranks, num_blocks, steps, None)
        self._head, self._hidden, self._drops_rows = head, hidden, False

    def _fill(
        self, inputs: StepInputs, batch: Batch, spans: SlotSpans, tokens: Tensor
    ) -> StepInputs:
        inputs = super()._fill(inputs, batch, spans, tokens)
        inputs.x.copy_(self._head.join(inputs.x, self._hidden.before(spans)))
        return inputs

    def _after_layers(self, batch: Batch, inputs: StepInputs, x: Tensor) -> None:
        self._hidden.keep(self._tables.spans(batch), x * self._head.own_norm)
