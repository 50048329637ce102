"""Validation and the canonical form of a scene. The schema file is the only definition of one."""

import json
import re
from functools import cache
from typing import Any

import jsonschema_rs

from imgx.resources import SCHEMAS
from imgx.scenes.row import Scene

_HEX = re.compile(r"#([0-9A-Fa-f]{3}){1,2}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class SceneError(ValueError):
    """Not a valid scene. The message starts with the JSON path of the fault."""


def schema() -> dict[str, Any]:
    """A fresh copy of the scene's JSON Schema, which the caller may change."""
    return json.loads((SCHEMAS / "scene.schema.json").read_bytes())


def canonical(obj: object) -> Scene:
    """A valid copy of `obj` with its keys in order and its colours as `#RRGGBB`, or `SceneError`."""
    validator, root = _compiled()
    scene = _repair(obj, root)
    if not validator.is_valid(scene):
        raise SceneError(_describe(next(validator.iter_errors(scene))))
    for number, element in enumerate(scene["compositional_deconstruction"]["elements"]):
        if (box := element.get("bbox")) and not (box[0] < box[2] and box[1] < box[3]):
            raise SceneError(
                f"$.compositional_deconstruction.elements[{number}].bbox: {box} is not "
                "[y_min, x_min, y_max, x_max] with each min below its max"
            )
    return scene


def canonical_text(scene: Scene) -> str:
    """The minified JSON of a canonical scene."""
    return json.dumps(scene, separators=(",", ":"), ensure_ascii=False)


@cache
def _compiled() -> tuple[Any, dict[str, Any]]:
    root = schema()

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(root["$defs"][node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return jsonschema_rs.validator_for(root), inline(root)


def _repair(value: Any, node: dict[str, Any]) -> Any:
    """Walk the value beside its schema. Whatever does not fit is left as it is, for the validator to name."""
    if isinstance(value, dict):
        if "anyOf" in node:
            node = next((branch for branch in node["anyOf"] if _has_required(value, branch)), node)
        known = node.get("properties", {})
        ordered = {key: _repair(value[key], known[key]) for key in known if key in value}
        return ordered if len(ordered) == len(value) else value | ordered
    if isinstance(value, list) and "items" in node:
        return [_repair(item, node["items"]) for item in value]
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise SceneError(f"$: the text {value!a:.60} holds half of a character (a lone surrogate)")
    if "pattern" in node and isinstance(value, str) and _HEX.fullmatch(value):
        return (value if len(value) == 7 else "#" + "".join(digit * 2 for digit in value[1:])).upper()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _has_required(value: dict[str, Any], branch: dict[str, Any]) -> bool:
    return all(
        key in value and branch["properties"][key].get("const", value[key]) == value[key] for key in branch["required"]
    )


def _describe(error: Any) -> str:
    """Of the branches of an `anyOf`, report the one that the value comes closest to."""
    while branches := getattr(error.kind, "context", None):
        error = min(branches, key=lambda faults: (any("const" in f.schema_path for f in faults), len(faults)))[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.instance_path)
    message = error.message if len(error.message) <= 200 else f"{error.message[:100]} ... {error.message[-95:]}"
    return f"${path}: {message}"
