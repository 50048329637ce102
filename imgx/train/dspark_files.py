"""Drafters on disk: reading DFlash and DSpark checkpoints, and writing the layout that SGLang loads."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, Qwen3Config

from imgx.errors import UsageError
from imgx.hub import download, read_config
from imgx.train.dspark import Drafter
from imgx.train.settings import NEW_DRAFTER, DrafterTraining

TAPS = 5
BLANK_RANK = 16  # SGLang insists on a Markov head, so a drafter that has none is written with one of zeros
BACKBONE = (
    *("hidden_size", "vocab_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "is_causal", "layer_types"),
    *("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta"),
)
# Variants that SGLang serves and that change the arithmetic without adding a weight.
UNSUPPORTED = ("use_gemma_norm", "attention_value_scale", "final_logit_softcapping", "quantization_config")


def new_drafter(settings: DrafterTraining, target: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Drafter:
    depth, heads = target.num_hidden_layers, target.num_attention_heads
    if depth < 2:
        raise UsageError(f"{settings.model}: a target needs at least two layers")
    first, last = (1, depth - 3) if depth > 3 else (0, depth - 2)
    config = Qwen3Config(
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        intermediate_size=3 * target.hidden_size,
        num_hidden_layers=settings.layers or NEW_DRAFTER["layers"],
        # The target's head counts divide by every --tp that the target allows.
        num_attention_heads=heads,
        num_key_value_heads=getattr(target, "num_key_value_heads", heads),
        head_dim=min(128, getattr(target, "head_dim", None) or target.hidden_size // heads),
        max_position_embeddings=target.max_position_embeddings,
        num_target_layers=depth,
        target_layer_ids=sorted({round(first + n * (last - first) / (TAPS - 1)) for n in range(TAPS)}),
        mask_token_id=max(tokenizer.added_tokens_decoder),  # any token will do that a scene cannot hold
        block_size=settings.block_size or NEW_DRAFTER["block_size"],
        markov_rank=NEW_DRAFTER["markov_rank"] if settings.markov_rank is None else settings.markov_rank,
        sample_from_anchor=True,
    )
    return Drafter(config)


def warm_drafter(settings: DrafterTraining, target: PreTrainedConfig) -> Drafter:
    """The drafter at `settings.init`. Heads that it lacks start afresh; any other mismatch is refused."""
    try:
        found, weights = _read(str(settings.init))
        head = weights.get("markov_head.markov_w2.weight")
        rank = head.shape[1] if head is not None and head.any() else 0
        config = _config(found, settings, rank)
        _check_fit(config, found, target)
        if not (rank and config.markov_rank):
            weights = {name: w for name, w in weights.items() if not name.startswith("markov_head.")}
        if rank != config.markov_rank or not found.get("confidence_head_with_markov", True) or not rank:
            weights = {name: w for name, w in weights.items() if not name.startswith("confidence_head.")}
        drafter = Drafter(config)
        missing, unknown = drafter.load_state_dict(weights, strict=False)
        if unknown:
            raise ValueError(f"it has weights that a plain DFlash or DSpark drafter does not, such as {unknown[0]}")
        if missing := [name for name in missing if not name.startswith(("markov_head.", "confidence_head."))]:
            raise ValueError(f"it lacks the weight {missing[0]}")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"--init {settings.init}: {error}") from error
    return drafter


def save_drafter(drafter: Drafter, folder: Path, dtype: torch.dtype) -> None:
    """`dtype` is the target's. SGLang picks each model's from its own config, and crashes when the two differ."""
    config, weights = copy.deepcopy(drafter.config), drafter.state_dict()
    if not config.markov_rank:
        config.markov_rank = BLANK_RANK
        weights |= {f"markov_head.markov_w{n}.weight": torch.zeros(config.vocab_size, BLANK_RANK) for n in (1, 2)}
    config.update(
        {
            "architectures": ["Qwen3DSparkModel"],
            "dtype": dtype,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": drafter.markov_head is not None,
        }
    )
    config.save_pretrained(folder)
    save_file({name: w.to("cpu", dtype) for name, w in weights.items()}, folder / "model.safetensors")


def _read(source: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration, with its nested drafter fields lifted to the top, and the drafter's own weights."""
    folder = Path(source) if Path(source).exists() else download(source, ["*.json", "*.safetensors"])
    if not folder.is_dir():
        raise ValueError("it is a file; name the folder that holds config.json and the weights")
    found = read_config(folder / "config.json")
    found |= (found.get("dflash_config") or {}) | (found.get("dspark_config") or {})
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise ValueError("it has no .safetensors file")
    weights = {name.removeprefix("model."): w for file in files for name, w in load_file(file).items()}
    return found, {name: w for name, w in weights.items() if not name.startswith(("embed_tokens.", "lm_head."))}


def _config(found: dict[str, Any], settings: DrafterTraining, rank: int) -> Qwen3Config:
    for key in ("block_size", "mask_token_id", "target_layer_ids", "num_hidden_layers"):
        if found.get(key) is None:
            raise ValueError(f"config.json has no {key}, so this is not a DFlash or DSpark drafter")
    for key in UNSUPPORTED:
        if found.get(key):
            raise ValueError(f"drafters with {key} are not supported")
    if settings.layers not in (None, found["num_hidden_layers"]):
        raise ValueError(f"it has {found['num_hidden_layers']} layers, which --layers cannot change")
    if rank and settings.markov_rank not in (None, 0, rank):
        raise ValueError(f"its Markov head has rank {rank}, which --markov-rank cannot change")
    dflash = not found.get("markov_rank")  # its block_size counts the anchor
    window = found.get("sliding_window") or found.get("swa_window_size")
    sliding = "sliding_attention" in (found.get("layer_types") or ())
    if sliding and not window:
        raise ValueError("config.json has sliding layers and no sliding_window")
    return Qwen3Config(
        **{key: found[key] for key in BACKBONE if found.get(key) is not None},
        use_sliding_window=sliding,
        sliding_window=window,
        num_target_layers=found.get("num_target_layers"),
        target_layer_ids=found["target_layer_ids"],
        mask_token_id=found["mask_token_id"],
        block_size=settings.block_size or found["block_size"] - dflash,
        markov_rank=(rank or NEW_DRAFTER["markov_rank"]) if settings.markov_rank is None else settings.markov_rank,
        sample_from_anchor=found.get("sample_from_anchor", not dflash),
    )


def _check_fit(config: Qwen3Config, found: dict[str, Any], target: PreTrainedConfig) -> None:
    depth = target.num_hidden_layers
    for what, its, needed in (
        ("hidden size", config.hidden_size, target.hidden_size),
        ("vocabulary", found.get("draft_vocab_size") or config.vocab_size, target.vocab_size),
        ("number of target layers", config.num_target_layers or depth, depth),
    ):
        if its != needed:
            raise ValueError(f"it was made for another model: its {what} is {its}, and the target's is {needed}")
    if not all(0 <= layer < depth - 1 for layer in config.target_layer_ids):
        raise ValueError(f"it reads target layers {config.target_layer_ids}, and only 0 to {depth - 2} can be read")
