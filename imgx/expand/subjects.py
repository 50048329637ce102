"""Reading a prompt: its subjects, with their colours, counts and places, and its quoted text.

This is a chunker over word lists, not a parser. A subject is a run of words between links and punctuation, and is
known by its last word.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from imgx.expand import words

_QUOTED = r'(?<!\w)"[^"]+"|“[^”]+”|„[^“”]+[“”]|«[^»]+»|「[^」]+」' + r"|(?<!\w)['\u2018]\S.{0,400}?['\u2019](?!\w)"
_TOKEN = re.compile(rf"(?P<quoted>{_QUOTED})|(?P<word>{words.WORD.pattern})|\S")
_SIDE = re.compile(r"(left|right) of\b", re.IGNORECASE)
_RELATIONS = {
    "left of": r"\bleft (side )?of\b",
    "right of": r"\bright (side )?of\b",
    "above": r"\b(above|atop|on top of)\b",
    "below": r"\b(below|beneath|under|underneath)\b",
}


@dataclass(frozen=True, slots=True)
class Subject:
    phrase: str  # the prompt's own words, with their article or number; for quoted text, what is between the quotes
    start: int
    end: int
    head: str = ""  # the stem of the noun
    colours: frozenset[str] = frozenset()
    count: int | None = None
    quoted: bool = False
    setting: bool = False  # it belongs in the background


@dataclass(frozen=True, slots=True)
class Relation:
    first: Subject
    name: str
    second: Subject

    @property
    def axis(self) -> int:
        """0 for y and 1 for x, as in a box."""
        return int(self.name in ("left of", "right of"))

    @property
    def ordered(self) -> tuple[Subject, Subject]:
        """The two subjects, from left to right or from top to bottom."""
        return (self.first, self.second) if self.name in ("left of", "above") else (self.second, self.first)


def subjects(prompt: str) -> list[Subject]:
    """At least one: a prompt with no noun to find, such as an emoji, is its own subject."""
    found = [subject for run in _runs(prompt) if (subject := _subject(prompt, run))]
    return found or [Subject(prompt, 0, len(prompt), head=prompt.casefold())]


def relations(prompt: str, found: list[Subject]) -> list[Relation]:
    """What the words between two neighbouring subjects of one clause say of their places."""
    return [
        Relation(first, name, second)
        for first, second in pairwise(found)
        if not re.search(r"[.,;:!?]|\b(and|it|them|not)\b", gap := prompt[first.end : second.start].lower())
        for name, pattern in _RELATIONS.items()
        if re.search(pattern, gap) and not second.setting
    ]


def _runs(prompt: str) -> Iterator[list[re.Match[str]]]:
    run: list[re.Match[str]] = []
    for token in _TOKEN.finditer(prompt):
        word = (token["word"] or "").lower()
        if word == "and" and run and run[-1][0].lower() in words.COLOURS and _colour_follows(prompt, token.end()):
            run.append(token)
        elif token["quoted"]:
            yield from (run, [token])
            run = []
        elif not word or word in words.LINKS or _SIDE.match(prompt, token.start()):
            yield run
            run = []
        elif word in words.DETERMINERS or (word in words.NUMBERS and len(run) > 1):
            yield run
            run = [token]
        else:
            run.append(token)
    yield run


def _colour_follows(prompt: str, at: int) -> bool:
    word = words.WORD.search(prompt, at)
    return word is not None and word[0].lower() in words.COLOURS


def _subject(prompt: str, run: list[re.Match[str]]) -> Subject | None:
    if not run:
        return None
    start = run[0].start()
    if run[0]["quoted"]:
        text = run[0][0][1:-1].strip()
        return Subject(text, start, run[0].end(), quoted=True) if text else None
    names = [token[0].lower() for token in run]
    before = words.WORD.findall(prompt[max(start - 20, 0) : start].lower())[-1:]
    determined = names[0] in words.DETERMINERS or names[0] in words.NUMBERS
    while len(names) > determined and _is_verb(names):
        names.pop()
    if len(names) <= determined or words.NEGATIONS.intersection(before):
        return None
    head, end = words.stem(names[-1]), run[len(names) - 1].end()
    compound = head in words.PARTS and len(names) > 1 and names[-2] not in words.POSITIONS
    if (head in words.FRAMING and not compound) or names in (["background"], ["the", "background"]):
        return None
    plural = words.singular(names[-1]) != names[-1]
    count = 1 if names[0] in ("a", "an") and not plural else words.NUMBERS.get(names[0])
    if plural and re.fullmatch(r"[1-9][0-9]{0,2}", names[0]):
        count = int(names[0])
    placed = before in (["in"], ["on"], ["at"], ["under"], ["against"])
    setting = head in words.BACKDROPS or (placed and (head in words.PLACES or set(names) <= words.COLOURS))
    colours = frozenset(words.stem(name) for name in names[:-1] if name in words.COLOURS)
    return Subject(prompt[start:end], start, end, head, colours, count, setting=setting)


def _is_verb(names: list[str]) -> bool:
    """Whether the last word is a participle or adverb, as in "an owl standing", and not the noun of "a red ring"."""
    after_modifier = len(names) > 1 and (names[-2] in words.DETERMINERS or names[-2] in words.COLOURS)
    looks_so = re.fullmatch(r"\w*[aeiouy]\w*(ing|[^e]ed|(?<!f)(?<!el)(?<!i)ly)", names[-1]) is not None
    return looks_so and not after_modifier and words.singular(names[-1]) not in words.NOUNS_LIKE_VERBS
