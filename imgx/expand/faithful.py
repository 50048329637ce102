"""Whether a valid scene shows what its prompt asked for. The same checks judge every attempt."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import Any

from imgx.expand import words
from imgx.expand.prompt import worked_examples
from imgx.expand.reply import elements
from imgx.expand.subjects import Relation, Subject, relations, subjects
from imgx.scenes.row import Scene

_THINNEST_BOX = 10
_COPIED_RUN = 5  # words in a row

Element = dict[str, Any]


def faults(prompt: str, scene: Scene) -> list[str]:
    """What is wrong with a canonical scene, in words that a model or a user can act on. Empty when it is faithful."""
    wanted = subjects(prompt)
    return [
        *(fault for subject in wanted for fault in _lost(subject, scene)),
        *(fault for subject in wanted for fault in _miscounted(subject, wanted, scene)),
        *_bad_boxes(prompt, scene),
        *(fault for relation in relations(prompt, wanted) for fault in _misplaced(relation, scene)),
        *_copied(prompt, scene),
    ]


def _lost(subject: Subject, scene: Scene) -> Iterator[str]:
    """The summary does not count: a model can repeat the prompt there and still draw something else."""
    if subject.quoted:
        if not _shown_by(subject, scene) and _plain(subject.phrase) not in _plain(" ".join(_lettering(scene))):
            yield f'no text element says "{subject.phrase}" letter for letter'
    elif not any(_mentions(text, subject) for text in _descriptions(scene)):
        yield f'"{subject.phrase}" is missing'


def _miscounted(subject: Subject, wanted: list[Subject], scene: Scene) -> Iterator[str]:
    """A count is kept by that many elements, or by one that states it."""
    alike = [other for other in wanted if other.head == subject.head and other.colours >= subject.colours]
    if subject.count is None or any(other.count is None for other in alike):
        return
    count = sum(other.count or 0 for other in alike)
    shown = len(_shown_by(subject, scene))
    if count == 1:
        wrong = sum(_is_about(element, subject) for element in elements(scene)) > 1
    else:
        spellings = {str(subject.count), *(word for word, n in words.NUMBERS.items() if n == subject.count)}
        stated = any(_mentions(text, subject) and spellings & words.stems(text) for text in _descriptions(scene))
        wrong = shown != count and not (shown < count and (stated or subject.count == 1))
    if wrong:
        yield f'"{subject.phrase}" has {shown} elements, not {count}'


def _bad_boxes(prompt: str, scene: Scene) -> Iterator[str]:
    boxed = [element for element in elements(scene) if "bbox" in element]
    if len(boxed) < len(elements(scene)):
        yield "an element has no box"
    if len(boxed) > 1 and len({tuple(element["bbox"]) for element in boxed}) == 1:
        yield "all elements have the same box"
    for element in boxed:
        top, left, bottom, right = element["bbox"]
        if min(bottom - top, right - left) < _THINNEST_BOX:
            yield f"the box {element['bbox']} is too thin to hold anything"
        one_line = re.fullmatch(r"[ -~]{4,}", element.get("text", ""))
        if one_line and bottom - top > 4 * (right - left) and "vertical" not in f"{prompt} {element['desc']}".lower():
            yield f'the box of "{element["text"]}" is tall and narrow: x and y look transposed'


def _misplaced(relation: Relation, scene: Scene) -> Iterator[str]:
    earlier, later = ([e["bbox"] for e in _shown_by(subject, scene) if "bbox" in e] for subject in relation.ordered)
    # From the centre of one box to that of another, as (y, x), doubled.
    steps = [[b[i] + b[i + 2] - a[i] - a[i + 2] for i in (0, 1)] for a in earlier for b in later]

    def holds(axis: int) -> bool:
        return any(step[axis] > abs(step[1 - axis]) / 4 for step in steps)

    if steps and not holds(relation.axis):
        hint = ": x and y look transposed" if holds(1 - relation.axis) else ""
        yield f'"{relation.first.phrase}" is not {relation.name} "{relation.second.phrase}"{hint}'


def _copied(prompt: str, scene: Scene) -> Iterator[str]:
    texts = [scene.get("high_level_description", ""), *_descriptions(scene)]
    if copied := _word_runs(texts) & _example_runs() - _word_runs([prompt]):
        yield f'"{" ".join(min(copied))}" is copied from a worked example'


def _shown_by(subject: Subject, scene: Scene) -> list[Element]:
    """The elements that are about a subject or, when none is, those that mention it."""
    if subject.quoted:
        return [element for element in elements(scene) if _plain(subject.phrase) in _plain(element.get("text", ""))]
    about = [element for element in elements(scene) if _is_about(element, subject)]
    return about or [element for element in elements(scene) if _mentions(element["desc"], subject)]


def _is_about(element: Element, subject: Subject) -> bool:
    if element["type"] != "obj" or not _mentions(element["desc"], subject):
        return False
    lead = subjects(element["desc"])[0]
    return lead.head == subject.head and (not lead.colours or lead.colours >= subject.colours)


def _mentions(text: str, subject: Subject) -> bool:
    found = words.stems(text)
    # Scripts that put no spaces between words, and prompts that have no words, are matched as substrings.
    spaced = subject.head.isascii() and words.WORD.fullmatch(subject.head)
    named = subject.head in found or (not spaced and _plain(subject.head) in _plain(text.casefold()))
    return named and subject.colours <= found


def _descriptions(scene: Scene) -> list[str]:
    style = [value for value in scene.get("style_description", {}).values() if isinstance(value, str)]
    setting = scene["compositional_deconstruction"]["background"]
    things = [f"{element['desc']} {element.get('text', '')}" for element in elements(scene)]
    # That field is the background whether or not it says so.
    return [*things, f"{setting} background backdrop", " ".join(style)]


def _lettering(scene: Scene) -> list[str]:
    return [element["text"] for element in elements(scene) if element["type"] == "text"]


def _plain(text: str) -> str:
    """Line breaks and the way an accent is encoded do not change what a text says."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _word_runs(texts: list[str]) -> set[tuple[str, ...]]:
    lines = [words.WORD.findall(text.lower()) for text in texts]
    runs = (tuple(line[i : i + _COPIED_RUN]) for line in lines for i in range(len(line) - _COPIED_RUN + 1))
    common = words.LINKS | words.DETERMINERS | words.FRAMING
    return {run for run in runs if sum(word not in common for word in run) >= 2}


@cache
def _example_runs() -> set[tuple[str, ...]]:
    scenes = [example["scene"] for example in worked_examples()]
    return _word_runs([text for s in scenes for text in (s["high_level_description"], *_descriptions(s)[:-1])])
