"""Data folders that sit at the top of a checkout and inside the package in a wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent

PROMPTS = _ROOT / "prompts"
SCHEMAS = _ROOT / "schemas"
