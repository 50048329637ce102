"""Models, adapters and drafters as folders: naming them, reading what they were made for, and fetching them."""

import json
import os
from pathlib import Path

from msgspec.structs import replace

from imgx.errors import UsageError
from imgx.expand.engine import Setup

# Neither code nor pickles.
_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_SPARE_FILES = ["*/*", "consolidated*"]


def model_name(name: str) -> str:
    """A Hub id as it is, and a folder by one name however it was reached."""
    return str(Path(name).resolve()) if os.path.exists(name) else name


def adapter_base(adapter: str | None) -> str | None:
    if adapter is None:
        return None
    if not (base := _field(Path(adapter, "adapter_config.json"), "base_model_name_or_path")):
        raise UsageError(f"--adapter {adapter} has no adapter_config.json that names its base: name it with --model")
    return base


def drafter_target(draft: str | None) -> str | None:
    """The model for which `imgx train drafter` made this folder."""
    return _field(Path(draft, "imgx.json"), "target") if draft else None


def fetched(setup: Setup) -> Setup:
    """The setup with a local folder for each of its models, downloading what is missing."""
    names = {option: getattr(setup, option) for option in ("model", "adapter", "draft")}
    return replace(setup, **{option: _folder(option, name) for option, name in names.items() if name})


def _folder(option: str, name: str) -> str:
    folder = Path(name if os.path.exists(name) else _download(option, name))
    config = "adapter_config.json" if option == "adapter" else "config.json"
    if not (folder / config).is_file():
        hint = ". It is an adapter: pass it as --adapter" if (folder / "adapter_config.json").is_file() else ""
        hint = ". Its adapter is in the subfolder adapter" if (folder / "adapter" / config).is_file() else hint
        raise UsageError(f"--{option} {name} is not a folder with {config} in it{hint}")
    if not any(folder.glob("*.safetensors")):
        raise UsageError(
            f"--{option} {name} has no .safetensors weights. Pickled ones can run code, and are not loaded"
        )
    return str(folder)


def _download(option: str, name: str) -> str:
    from huggingface_hub import snapshot_download, utils

    utils.logging.set_verbosity_error()
    if not os.isatty(2):
        utils.disable_progress_bars()
    try:
        return snapshot_download(name, allow_patterns=_FILES, ignore_patterns=_SPARE_FILES)
    except Exception as error:  # the Hub's errors and those of its HTTP client share no other base
        raise UsageError(
            f"--{option} {name} is not a folder, and could not be fetched from Hugging Face (a gated or private model "
            f"needs `hf auth login`): {' '.join(str(error).split())[:300]}"
        ) from error


def _field(file: Path, name: str) -> str | None:
    if not os.path.isfile(file):
        return None
    try:
        value = json.loads(file.read_bytes()).get(name)
    except (ValueError, AttributeError) as error:
        raise UsageError(f"{file}: not a JSON object ({error})") from error
    return value if isinstance(value, str) else None
