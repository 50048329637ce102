"""A reply's JSON Schema as an xgrammar EBNF that admits only minified JSON.

xgrammar's own converter is not used: it counts `maxLength` by repetition, which makes every mask a scan of the
vocabulary and forbids escapes. A rule's `max_chars` bounds a string at almost no cost.
"""

import json
import re
from functools import cache
from typing import Any

from imgx.expand.reply import Schema, reply_schema

_ESCAPE = r'"\\" ["\\n]'
_CHARACTER = rf'([^"\\\x00-\x1f] | {_ESCAPE})'
_FIRST_CHARACTER = rf'([^"\\\x00-\x20] | {_ESCAPE})'
_CLAUSE_CHARACTER = r'[^"\\\x00-\x1f.{}<>]'
_PATTERNS = {"^#[0-9A-F]{6}$": r'"\"#"' + " [0-9A-F]" * 6 + r' "\""'}


@cache
def scene_grammar(*, tuned: bool) -> str:
    """The grammar of a first attempt."""
    return ebnf(reply_schema(tuned=tuned))


def ebnf(schema: Schema) -> str:
    """Beside standard keywords, a string's schema may have `prefix`: its opening, which one clause may follow."""
    rules: dict[str, str] = {}

    def rule(body: str, attribute: str = "") -> str:
        return rules.setdefault(f"{attribute} ::= {body}", f"r{len(rules)}")

    def string(node: Schema) -> str:
        if "pattern" in node:
            return _PATTERNS[node["pattern"]]
        bound = f"[max_chars={node['maxLength'] - 1}]"
        if "prefix" in node:
            clause = rule(f"{_CLAUSE_CHARACTER}*", bound)
            return rf'{_literal(_json(node["prefix"])[:-1])} (", " [a-z] {clause})? "."? "\""'
        rest = rule(f"{_CHARACTER}*", bound)
        return rf'"\"" {_FIRST_CHARACTER} {rest} "\""'

    def array(node: Schema) -> str:
        if "prefixItems" in node:
            return '"[" ' + ' "," '.join(map(value, node["prefixItems"])) + ' "]"'
        item, least = value(node["items"]), node.get("minItems", 0)
        items = f'{item} ("," {item}){{{max(least - 1, 0)},{node["maxItems"] - 1}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def members(node: Schema) -> str:
        """An object's first property is always a required one, so every other brings its own comma."""
        parts: list[str] = []
        for key, child in node["properties"].items():
            part = f"{_literal((',' if parts else '{') + _json(key) + ':')} {value(child)}"
            parts.append(part if key in node["required"] else f"({part})?")
        return " ".join(parts) + ' "}"'

    def value(node: Schema) -> str:
        if "$ref" in node:
            return value(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if "const" in node:
            return _literal(_json(node["const"]))
        if "anyOf" in node:
            return rule(" | ".join(map(value, node["anyOf"])))
        if node["type"] == "integer":
            return rule(_integers(node["minimum"], node["maximum"]))
        return rule({"string": string, "array": array, "object": members}[node["type"]](node))

    root = value(schema)
    return "".join(f"{name}{definition}\n" for definition, name in rules.items()) + f"root ::= {root}\n"


def standard_schema(node: Any) -> Any:
    """The schema without `prefix`, for a server. Servers escape patterns unevenly, so only plain words go in one."""
    if isinstance(node, list):
        return [standard_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "prefix" not in node:
        return {key: standard_schema(value) for key, value in node.items()}
    if not re.fullmatch(r"[A-Za-z0-9 ,'-]+", node["prefix"]):
        return {"const": node["prefix"]}
    return {
        "type": "string",
        "pattern": f"^{node['prefix']}(, [a-z][A-Za-z0-9 ,'-]{{0,{node['maxLength'] - 1}}})?[.]?$",
    }


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _literal(text: str) -> str:
    """EBNF's string literals escape as JSON's do."""
    return _json(text)


def _integers(low: int, high: int) -> str:
    """Whole numbers from `low` to `high`, taken in runs of a hundred or ten where those fit."""
    runs = []
    while low <= high:
        digits = next(n for n in (2, 1, 0) if n == 0 or (low and low % 10**n == 0 and low + 10**n - 1 <= high))
        runs.append(f'"{low // 10**digits}"' + " [0-9]" * digits)
        low += 10**digits
    return " | ".join(runs)
