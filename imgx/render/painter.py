"""From requests to pictures, on one worker of the team that shares them."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from imgx.parallel.context import Context, Policy
from imgx.parallel.team import Mesh
from imgx.parallel.vae import BandVae
from imgx.render.cascade import enlarge, reference_latent
from imgx.render.denoise import denoise
from imgx.render.families.base import Adapter, RowError
from imgx.render.model import Model
from imgx.render.stages import Stage, plan_stages
from imgx.render.wire import Request


def context_policy(name: str, warmup: int) -> Policy:
    return {
        "sync": Policy(),
        "displaced": Policy(stale_keys=True, stale_borders=True, warmup=warmup),
        "predicted": Policy(stale_keys=True, forecast=True, warmup=warmup),
    }[name]


class Painter:
    """Every worker of `mesh` calls `paint` with the same requests."""

    def __init__(self, pipe: Any, model: Model, mesh: Mesh | None = None, policy: Policy | None = None) -> None:
        module, name = model.family.adapter.split(":")
        self.context, self.policy = Context(mesh), policy or Policy()
        self.adapter: Adapter = getattr(import_module(f"imgx.render.families.{module}"), name)(
            pipe, model, self.context
        )
        self.vae = BandVae(pipe.vae, self.context.mesh) if "vae" in model.configs else None

    @property
    def ticks(self) -> int:
        return self.context.ticks + (self.vae.context.ticks if self.vae else 0)

    @torch.inference_mode()
    def paint(self, requests: Sequence[Request]) -> list[tuple[Tensor, str]]:
        """On the team's first worker, each request's pixels from -1 to 1 and its note. The rest get an empty list."""
        first = requests[0]
        stages = plan_stages(self.adapter.model, first.width, first.height, first.steps, first.direct)
        prompts = [self.adapter.encode(request, stages[0]) for request in requests]
        generators = [torch.Generator("cpu").manual_seed(request.seed) for request in requests]
        latent = denoise(self.adapter, first, stages[0], self.policy, prompts, generators)
        for stage in stages[1:]:
            latent = denoise(self.adapter, first, stage, self.policy, prompts, generators, self._grown(latent, stage))
        pixels = self.vae.decode(self.adapter.to_vae(latent), to=0) if self.vae else latent
        if pixels is None or self.context.mesh.image.rank:
            return []
        top, left = (pixels.shape[2] - first.height) // 2, (pixels.shape[3] - first.width) // 2
        pixels = pixels[:, :, top : top + first.height, left : left + first.width]
        return [(picture, prompt.note) for picture, prompt in zip(pixels, prompts, strict=True)]

    @torch.inference_mode()
    def develop(self, pixels: Tensor) -> Image.Image:
        """The 8-bit image, or `RowError` if it is not fit to keep."""
        if not pixels.sum().isfinite():
            raise RowError("the image has NaN or infinite values; --dtype bfloat16 or float32 may help")
        levels = pixels.add(1).mul_(127.5).clamp_(0, 255).round_().to(torch.uint8)
        if not levels.max():
            raise RowError("the image is all black")
        image = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).contiguous().cpu().numpy())
        self.adapter.screen(image)
        return image

    def _grown(self, latent: Tensor, stage: Stage) -> Tensor:
        if self.vae is None:
            return enlarge(latent, stage.height, stage.width)
        pixels = self.vae.decode(self.adapter.to_vae(latent))
        assert pixels is not None
        pixels = enlarge(pixels.clamp_(-1, 1), stage.height * self.vae.scale, stage.width * self.vae.scale)
        return reference_latent(latent, self.adapter.from_vae(self.vae.encode(pixels.clamp_(-1, 1))))
