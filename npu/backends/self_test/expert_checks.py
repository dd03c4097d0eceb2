"""The self-test's inputs for the operators of a mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npu.backends.base import Backend, Norm, Projection
from npu.backends.experts.base import Experts
from npu.backends.experts.stack import stack_matrices
from npu.backends.self_test.checks import Checks
from npu.backends.self_test.findings import Check
from npu.config.parts.experts import Routing
from npu.quantization.methods import Scheme

# The last one calls the others, unless a back end replaces it whole.
OPERATORS = ("normalize", "route", "dispatch", "grouped", "combine", "prepare_experts")
# Back ends have one kernel for a few rows of an expert, and one for many.
_COUNTS = ((1, 0, 2), (70, 3, 0))
_ROWS = 5
_SIDE = 64  # the outputs of `Checks.matrix`


def expert_checks(checks: Checks) -> dict[str, Check]:
    """There are none for a model without experts."""
    if (routing := checks.shapes.routing) is None:
        return {}
    return {name: getattr(_ExpertChecks(checks, routing), name) for name in OPERATORS}


@dataclass(frozen=True)
class _ExpertChecks:
    checks: Checks
    routing: Routing

    def normalize(self, backend: Backend) -> Tensor:
        checks, hidden = self.checks, self.checks.shapes.hidden
        norm = backend.hold_norm(Norm(1 + checks.noise(hidden, seed=1) / 4, None, 1e-6))
        x = (4 * checks.input(backend, _ROWS, hidden)).to(backend.residual_dtype)
        return checks.result(backend, backend.normalize(x, norm, backend.empty(_ROWS, hidden)))

    def route(self, backend: Backend) -> Tensor:
        """Gives each expert's weight, since a row's pairs may come in any order."""
        logits = backend.place(self._logits(_ROWS, self.routing.experts).to(backend.dtype))
        weights, experts = map(backend.download, backend.route(logits, self.routing))
        return torch.zeros(logits.shape).scatter_add_(1, experts.long(), weights.float())

    def dispatch(self, backend: Backend) -> Tensor:
        """Gives each pair's row and expert, since an expert's pairs may come in any order."""
        x, experts = self.checks.input(backend, _ROWS, self.checks.shapes.hidden), self._chosen()
        found = backend.dispatch(x, backend.place(experts), self.routing)
        rows, places, counts = map(backend.download, found)
        own = places[places >= 0].long()
        owners = torch.searchsorted(counts.cumsum(0), own, right=True) + self.routing.own.start
        is_right = owners == experts.flatten()[places >= 0]
        return torch.cat([rows[own].float().flatten(), is_right, places == -1, counts > 0])

    def grouped(self, backend: Backend) -> Tensor:
        checks, grouped, results = self.checks, backend.grouped(), []
        for scheme in self._schemes:
            for inputs in (checks.shapes.hidden, checks.shapes.expert_width):
                matrices = [checks.matrix(scheme, inputs, seed, bias=False) for seed in range(3)]
                packed = grouped.pack(stack_matrices(matrices, len(matrices)))
                product = grouped.bind({name: each.contiguous() for name, each in packed.items()})
                for counts in _COUNTS:
                    x = checks.input(backend, sum(counts) + 2, inputs, seed=4)
                    y = product(x, backend.place(torch.tensor(counts)), backend.dtype)
                    results.append(y[: sum(counts)])
        return checks.result(backend, *results)

    def combine(self, backend: Backend) -> Tensor:
        """The results that belong to no pair are NaN."""
        checks, routing, hidden = self.checks, self.routing, self.checks.shapes.hidden
        experts = self._chosen().flatten()
        is_own = (experts >= routing.own.start) & (experts < routing.own.stop)
        count, results = int(is_own.sum()), checks.noise(len(experts), hidden)
        places = torch.full_like(experts, -1)
        places[is_own], results[count:] = torch.arange(count).flip(0).int(), torch.nan
        placed = backend.place(results.to(backend.dtype)), backend.place(places)
        weights = checks.input(backend, _ROWS, routing.top_k, seed=1)
        shares = (None, checks.input(backend, _ROWS, hidden, seed=2))
        totals = (backend.combine(*placed, weights, shared, routing) for shared in shares)
        return checks.result(backend, *totals)

    def prepare_experts(self, backend: Backend) -> Tensor:
        """A small layer, in which another rank has the first expert."""
        checks, results = self.checks, []
        routing = Routing(4, 2, self.routing.renormalize, range(1, 4))
        # A card's formats are checked under `grouped`. Here, 16 bits would blur W8A8's rounding.
        for scheme in self._schemes if backend.operator_set == "host" else (None,):
            gate, up, down = (
                tuple(
                    Projection.of(checks.matrix(scheme, _SIDE, seed, bias=False)) for seed in seeds
                )
                for seeds in ((1, 2, 3), (4, 5, 6), (7, 8, 9))
            )
            kernel = backend.prepare_experts(Experts(None, routing, gate, up, down, residual=True))
            x, shared, out = (checks.input(backend, _ROWS, _SIDE, seed=seed) for seed in range(3))
            logits = backend.place(self._logits(_ROWS, routing.experts + 1).to(backend.dtype))
            results.append(kernel(2 * x, logits, shared / 2, (out / 4).to(backend.residual_dtype)))
        return checks.result(backend, *results)

    @property
    def _schemes(self) -> tuple[Scheme | None, ...]:
        return (None, *self.checks.shapes.schemes)

    def _logits(self, rows: int, count: int) -> Tensor:
        """The largest are far enough apart that no rounding changes a choice."""
        return -self.checks.noise(rows, count, seed=3).argsort(dim=1, stable=True) / 4

    def _chosen(self) -> Tensor:
        """The first row surely has some of this rank's experts."""
        routing = self.routing
        experts = self._logits(_ROWS, routing.experts).topk(routing.top_k).indices
        experts[0] = (torch.arange(routing.top_k) + routing.own.start) % routing.experts
        return experts.int()
