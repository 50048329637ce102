"""Models' files: fetching them from the Hugging Face hub, and reading their configs."""

import json
import os
from pathlib import Path
from typing import Any

from imgx.errors import UsageError
from imgx.wording import brief


def download(
    repo: str, patterns: list[str], *, without: list[str] | None = None, revision: str | None = None, advice: str = ""
) -> Path:
    """The cached folder, with the files that match. An error gives the next step, and ends with `advice`."""
    from huggingface_hub import errors, snapshot_download, utils

    utils.logging.set_verbosity_error()
    if not os.isatty(2):
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=without))
    except errors.GatedRepoError:
        cause = f"it is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is not a folder here, or a model on the hub. Check the name; if it is private, run `hf auth login`"
    except Exception as error:  # the hub's errors and those of its HTTP client share no other base
        cause = f"check the network and `hf auth login`, or name a local folder ({brief(error)})"
    raise UsageError(f"cannot get {repo}: {cause}. {advice}".rstrip())


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(content, dict):
        raise UsageError(f"cannot read {path}: it is not a JSON object")
    return content
