"""The one training loop: data order, schedule, several processes, progress, checkpoints and interruption."""

import math
import random
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache

import torch
from accelerate import Accelerator
from torch import nn
from tqdm import tqdm

from imgx.errors import ImgxError, UsageError
from imgx.train.examples import Example
from imgx.train.output import Output
from imgx.train.settings import Training

WARMUP_SHARE, DECAY_SHARE = 0.04, 0.4


def fit(
    objective: nn.Module,
    examples: Sequence[Example],
    settings: Training,
    output: Output,
    accelerator: Accelerator,
    autocast: torch.autocast,
) -> int:
    """Minimise `objective(example)`, a mean loss per reply token, and return the number of steps taken in all.

    What a step does depends only on its number, so neither a restart nor the number of processes changes the result.
    """
    total = settings.max_steps or settings.epochs * math.ceil(len(examples) / settings.batch_size)
    weights = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    step = output.restore(weights, optimizer)
    if len(accelerator.gather(torch.tensor([step], device=accelerator.device)).unique()) > 1:
        raise UsageError(f"the processes found different checkpoints in {settings.output}: -o must be a shared folder")
    if step:
        output.say(f"Resuming after step {step} of {total}." if step < total else f"All {step} steps are done already.")
    model = accelerator.prepare_model(objective.train(), device_placement=False)
    bar = tqdm(total=total, initial=step, unit="step", disable=None if accelerator.is_main_process else True)

    with bar, _deferred_signals() as signals:
        while step < total:
            loss = _accumulate(model, examples, settings, step, accelerator, autocast)
            report = torch.tensor([loss, len(signals)], device=accelerator.device)
            loss, interrupted = accelerator.reduce(report, "sum").tolist()
            norm = nn.utils.clip_grad_norm_(weights.values(), 1.0).item()
            if not math.isfinite(loss + norm):
                raise ImgxError(f"training diverged at step {step + 1}: start again with a lower --learning-rate")
            optimizer.param_groups[0]["lr"] = settings.learning_rate * schedule(step, total)
            optimizer.step()
            optimizer.zero_grad()
            step += 1

            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if bar.disable and step % math.ceil(total / 20) == 0:
                output.say(f"Step {step} of {total}: loss {loss:.3f}")
            if interrupted or step == total or step % settings.save_every == 0:
                output.checkpoint(step, weights, optimizer)
            if interrupted:
                output.say(f"Saved step {step}.")
                raise KeyboardInterrupt
    objective.eval()
    return step


def schedule(step: int, total: int) -> float:
    """Warm up, hold, then fall linearly. The flat middle lets a finished run be extended."""
    return min(1.0, (step + 1) / (WARMUP_SHARE * total), (total - step) / (DECAY_SHARE * total))


def _accumulate(
    model: nn.Module,
    examples: Sequence[Example],
    settings: Training,
    step: int,
    accelerator: Accelerator,
    autocast: torch.autocast,
) -> float:
    """Add up a step's gradient one scene at a time, which needs no padding. Returns this process's part of the loss."""
    size, processes = settings.batch_size, accelerator.num_processes
    draws = range(step * size, (step + 1) * size)
    batch = {n: examples[_order(len(examples), settings.seed, n // len(examples))[n % len(examples)]] for n in draws}
    tokens = sum(example.reply_length for example in batch.values())
    shares = [(n, batch[n].reply_length / tokens) for n in draws[accelerator.process_index :: processes]]
    shares = shares or [(draws[0], 0.0)]  # a process with no scene still has to join the gradient exchange
    total = 0.0
    for n, share in shares:
        torch.manual_seed(hash((settings.seed, n)))
        with nullcontext() if n == shares[-1][0] else accelerator.no_sync(model):
            with autocast:
                loss = model(batch[n]) * share
            accelerator.backward(loss * processes)  # the exchange takes a mean
        total += loss.item()
    return total


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C or SIGTERM, so that the step can finish and be saved."""
    seen: list[int] = []
    before = {n: signal.signal(n, lambda number, _: seen.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
