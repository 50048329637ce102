"""What a training is asked to do. The defaults suit a model of a few billion parameters on GPUs."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Training:
    scenes: tuple[str, ...]
    model: str
    output: Path
    learning_rate: float
    epochs: int
    max_steps: int | None = None
    batch_size: int = 16  # scenes a step, over all processes together
    holdout: float = 0.05
    seed: int = 0
    dtype: str = "auto"  # bfloat16 on a GPU that has it, and otherwise float32
    save_every: int = 200
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpanderTraining(Training):
    learning_rate: float = 2e-4
    epochs: int = 2
    rank: int = 32
    merge: bool = True


@dataclass(frozen=True, kw_only=True)
class DrafterTraining(Training):
    learning_rate: float = 6e-4
    epochs: int = 6
    anchors: int = 512
    init: str | None = None
    # None means that of `init`, or else the value in NEW_DRAFTER.
    layers: int | None = None
    block_size: int | None = None
    markov_rank: int | None = None


NEW_DRAFTER = {"layers": 5, "block_size": 7, "markov_rank": 256}  # DeepSeek's settings for Qwen3-4B

# These say how long a run goes on, on what hardware and where it writes, so they may change when it is resumed.
FREE_ON_RESUME = {"scenes", "output", "epochs", "max_steps", "dtype", "save_every", "overwrite", "merge"}
