"""What the two trainings share around the loop: the scenes, the frozen model, the folder and the final figures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from safetensors import SafetensorError
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from imgx.errors import ImgxError, UsageError
from imgx.expand.prompt import tuned_base
from imgx.scenes.reader import read_rows
from imgx.scenes.row import Row
from imgx.train.examples import Example, Serving, digest, encode_all, split
from imgx.train.loop import fit
from imgx.train.output import Output
from imgx.train.settings import Training


@dataclass
class Job:
    settings: Training
    accelerator: Accelerator
    output: Output
    rows: list[Row]
    serving: Serving
    training: list[Example]
    held_out: list[Example]
    steps: int = 0

    def load_model(self) -> PreTrainedModel:
        """The frozen model on this process's device. The random generator is then seeded for new weights."""
        device = self.accelerator.device
        with _loading(self.settings.model):
            model = AutoModelForCausalLM.from_pretrained(
                self.settings.model,
                dtype=torch.bfloat16 if self.accelerator.mixed_precision == "bf16" else torch.float32,
                device_map={"": device},
                use_safetensors=True,
                trust_remote_code=False,
            )
        torch.manual_seed(self.settings.seed)
        return model.requires_grad_(False)

    def fit(self, objective: nn.Module) -> None:
        weights = sum(weight.numel() for weight in objective.parameters() if weight.requires_grad)
        self.output.say(
            f"Training {weights:,} weights on {len(self.training):,} scenes, with {len(self.held_out):,} held out "
            f"({self.accelerator.num_processes} x {self.accelerator.device.type})."
        )
        self.steps = fit(objective, self.training, self.settings, self.output, self.accelerator)

    @torch.no_grad()
    def held_out_sum(self, measure: Callable[[Example], Tensor]) -> list[float]:
        """The sum of `measure` over the held-out scenes, which the processes share out."""
        mine = self.held_out[self.accelerator.process_index :: self.accelerator.num_processes]
        bar = tqdm(mine, "Measuring", unit="scene", leave=False, disable=None if self.output.main else True)
        with self.accelerator.autocast():
            parts = [measure(example).double() for example in bar] or [measure(self.held_out[0]).double() * 0]
        return self.accelerator.reduce(torch.stack(parts).sum(0).to(self.accelerator.device), "sum").tolist()

    def report(self, **figures: Any) -> dict[str, Any] | None:
        counts = {"steps": self.steps, "train_scenes": len(self.training), "held_out_scenes": len(self.held_out)}
        return {"output": str(self.settings.output), **counts, **figures} if self.output.main else None


@contextmanager
def open_job(settings: Training, kind: str) -> Iterator[Job]:
    """Everything that can be refused is refused here, before any weights load."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_flush_denormal(True)  # a confident softmax is full of them, and CPUs take many times longer over each
    rows = read_rows(settings.scenes)
    cuda = torch.cuda.is_available()
    bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    accelerator = Accelerator(cpu=not cuda, mixed_precision="bf16" if bf16 else "no")
    output = Output(settings, kind, accelerator.is_main_process)
    with output.claimed():
        serving = _serving(settings.model, tuned=kind == "expander" or tuned_base(settings.model) is not None)
        training, held_out = split(encode_all(rows, serving, output.say), settings.holdout)
        output.check(digest(training))
        try:
            yield Job(settings, accelerator, output, rows, serving, training, held_out)
        except torch.OutOfMemoryError as error:
            raise ImgxError(f"out of GPU memory: each GPU has to hold all of {settings.model}. {error}") from error
    accelerator.end_training()


def _serving(model: str, *, tuned: bool) -> Serving:
    with _loading(model):
        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise UsageError(f"--model {model} has no chat template: use an instruction-tuned model")
    return Serving(tokenizer, config, tuned=tuned)


@contextmanager
def _loading(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"cannot load --model {model}: {error}") from error
