"""The file by which a folder says that `imgx train` made it, and from which model."""

import json
from pathlib import Path

from imgx.errors import UsageError
from imgx.hub import read_config

MARKER, VERSION = "imgx.json", 1
_MODEL_KEY = {"expander": "base", "drafter": "target"}


def write_marker(folder: Path, kind: str, model: str) -> None:
    (folder / MARKER).write_text(json.dumps({"version": VERSION, "kind": kind, _MODEL_KEY[kind]: model}) + "\n")


def tuned_base(model: str | None) -> str | None:
    """The model that a folder made by `imgx train expander` was tuned from. None for anything else."""
    return _trained_on(model, "expander")


def drafter_target(draft: str | None) -> str | None:
    """The model for which `imgx train drafter` made this folder. None for anything else."""
    return _trained_on(draft, "drafter")


def _trained_on(folder: str | None, kind: str) -> str | None:
    if folder is None or not (marker := Path(folder, MARKER)).is_file():
        return None
    made = read_config(marker)
    try:
        if made["version"] != VERSION:
            raise UsageError(f"{marker}: version {made['version']} is not one that this imgx reads")
        return str(made[_MODEL_KEY[kind]]) if made["kind"] == kind else None
    except KeyError as error:
        raise UsageError(f"{marker}: not a file that `imgx train` wrote (it has no {error})") from None
