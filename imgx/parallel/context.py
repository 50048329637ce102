"""The one object that tells every layer which step it is, and how fresh the other bands' data has to be."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imgx.parallel.bands import Bands, ceil_div
from imgx.parallel.team import Mail, Mesh, Transfer


@dataclass(frozen=True)
class Policy:
    """What may come from the previous step once the warm-up is over. The default is nothing."""

    stale_keys: bool = False
    stale_borders: bool = False  # convolution rows and GroupNorm moments
    forecast: bool = False  # whether stale keys and values are extrapolated
    warmup: int = 0


class Context:
    def __init__(self, mesh: Mesh | None = None) -> None:
        self.mesh = mesh or Mesh()
        self.bands = Bands((0, 1), 1)
        self.policy = Policy()
        self.window: int | None = None
        self.step, self.steps = 0, 1
        self.branch: Hashable = None  # tells apart several passes through the same layers in one step
        self.ticks = 0  # rises while work goes on, so that a supervisor can tell slow from stuck
        self.transfers: dict[Hashable, Transfer] = {}
        self.memory: dict[Hashable, Any] = {}  # whatever layers keep between the steps of a stage

    @contextmanager
    def stage(self, bands: Bands, policy: Policy, steps: int = 1, window: int | None = None) -> Iterator[None]:
        """One run of denoising steps on one grid. Nothing that it keeps outlives it."""
        self.bands, self.policy, self.window, self.step, self.steps = bands, policy, window, 0, steps
        try:
            yield
            for transfer in self.transfers.values():
                transfer.wait()
        finally:
            self.transfers, self.memory = {}, {}

    @property
    def rank(self) -> int:
        return self.mesh.patches.rank

    @property
    def warm(self) -> bool:
        """Whether this step is past the first one and the warm-up."""
        return self.step > self.policy.warmup

    @property
    def feeds_next(self) -> bool:
        """Whether the next step will use what this one sends in the background."""
        return self.policy.warmup <= self.step < self.steps - 1

    def level(self, tokens: int) -> tuple[Bands, int | None]:
        """The bands and the window at the U-Net level where this worker has `tokens` tokens."""
        for depth in range(self.bands.width.bit_length() + 1):
            bands = self.bands.shrunk(2**depth)
            if len(bands.rows(self.rank)) * bands.width == tokens:
                return bands, self.window and ceil_div(self.window, 2**depth)
        raise ValueError(f"no level of {self.bands} gives worker {self.rank} {tokens} tokens")

    def trade(self, layer: Hashable, send: Mail, like: Tensor, sources: list[int]) -> Mail:
        """Send small tensors and return those of `sources`: this step's, or the last step's if the policy says so."""
        receive = {peer: torch.empty_like(like) for peer in sources}
        stale = self.policy.stale_borders and layer is not None
        if stale and self.warm:
            previous = self.transfers[layer].wait()
            self.transfers[layer] = self.mesh.bulk.exchange(send, receive)
            return previous
        transfer = self.mesh.patches.exchange(send, receive)
        if stale:
            self.transfers[layer] = transfer
        return transfer.wait()
