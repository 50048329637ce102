"""The denoising loop. Every worker holds the whole latent and runs the sampler; only the denoiser is shared out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imgx.parallel.context import Policy
from imgx.render.cascade import Anchor, restart
from imgx.render.families.base import Adapter, Prompt
from imgx.render.stages import Stage
from imgx.render.wire import Request


def denoise(
    adapter: Adapter,
    request: Request,
    stage: Stage,
    policy: Policy,
    prompts: Sequence[Prompt],
    generators: list[torch.Generator],
    reference: Tensor | None = None,
) -> Tensor:
    """One stage of a batch of images with `request`'s settings: from noise, or from a cascade's `reference`."""
    context, scheduler = adapter.context, adapter.scheduler(request, stage)
    x = torch.cat([adapter.noise(generator, stage) for generator in generators]).to(adapter.device)
    if reference is None:
        x, timesteps, anchor = x * getattr(scheduler, "init_noise_sigma", 1), scheduler.timesteps, None
    else:
        timesteps = restart(scheduler, stage)
        anchor = Anchor(scheduler, reference, timesteps)  # first, since adding noise moves the schedule to the device
        x = scheduler.add_noise(reference, x, timesteps[:1])
    scaled = getattr(scheduler, "scale_model_input", lambda x, _: x)
    random = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}

    # The sampler's timesteps stay on the host and the denoiser's on the device, so that neither waits for the other.
    with context.stage(stage.bands(adapter.model, context.mesh.patches.size), policy, len(timesteps), stage.window):
        for step, (timestep, on_device) in enumerate(zip(timesteps, timesteps.to(adapter.device), strict=True)):
            context.step, context.ticks = step, context.ticks + 1
            noisy = scaled(x, timestep)
            out, *negative = _predict(adapter, noisy, on_device, prompts)
            if negative:
                out = torch.lerp(negative[0], out, adapter.guidance(request, step))
            if anchor:
                out = anchor.pull(out, noisy, step)
            x = scheduler.step(out, timestep, x, **random, return_dict=False)[0]
    return x


def _predict(adapter: Adapter, x: Tensor, timestep: Tensor, prompts: Sequence[Prompt]) -> Sequence[Tensor]:
    """The denoiser's output for each guidance branch, put together from every worker's share."""
    mesh, bands = adapter.context.mesh, adapter.context.bands
    branches = range(len(prompts[0].branches))
    shares = [
        (branches[half :: mesh.branches], bands.rows(patch))
        for half in range(mesh.branches)
        for patch in range(mesh.patches.size)
    ]
    shapes = [(len(own) * len(x), x.shape[1], len(rows), bands.width) for own, rows in shares]
    own, rows = shares[mesh.image.rank]
    if own and rows:
        texts: dict[int, list[Any]] = {branch: [prompt.branches[branch] for prompt in prompts] for branch in own}
        out = adapter.predict(x[:, :, rows.start : rows.stop], timestep, texts).float()
    else:
        out = x.new_empty(shapes[mesh.image.rank])
    parts, size = mesh.image.gather(out, shapes), mesh.patches.size
    return torch.cat([torch.cat(parts[at : at + size], 2) for at in range(0, len(parts), size)]).split(len(x))
