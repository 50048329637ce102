import pytest
from expand.expanding import BOTTOM, LEFT, RIGHT, TOP, scene

from imgx.expand.faithful import faults
from imgx.expand.subjects import subjects

PHOTO = {"aesthetics": "calm", "lighting": "daylight", "photo": "35mm, eye level", "medium": "photograph"}
INK = {"aesthetics": "calm", "lighting": "daylight", "medium": "ink", "art_style": "loose wash"}
BOTH = "a yellow bowl and a white baseball glove"
SIGN = 'a sign saying "Grüße 公司"'


@pytest.mark.parametrize(
    ("prompt", "found"),
    [
        (BOTH, ["a yellow bowl", "a white baseball glove"]),
        ("a photo of a dog right of a teddy bear", ["a dog", "a teddy bear"]),
        ("a store front with a cat in the upper corner", ["a store front", "a cat"]),
        ("a photo of an owl standing", ["an owl"]),
        ("a black and white cat without a collar", ["a black and white cat"]),
        (SIGN, ["a sign", "Grüße 公司"]),
        ("a baker's 9\" pie -- cooling", ["a baker's 9", "pie"]),
        ("🦊", ["🦊"]),
    ],
)
def test_subjects(prompt, found):
    assert [subject.phrase for subject in subjects(prompt)] == found


@pytest.mark.parametrize(
    ("prompt", "drawn"),
    [
        (BOTH, scene(("A glazed yellow bowl", LEFT), ("A baseball glove of white leather", RIGHT))),
        ("two foxes", scene(("A fox, asleep", LEFT), ("A fox, alert", RIGHT))),
        ("two bookshelves", scene(("A bookshelf", LEFT), ("A tall bookshelf", RIGHT))),
        ("nine candles", scene(("Nine candles in a row", LEFT))),
        ("a cup above a book", scene(("A cup", TOP), ("A book", BOTTOM))),
        ("a cup right of a book", scene(("A cup", RIGHT), ("A book", LEFT))),
        ("a cup on a grey background", scene(("A cup", LEFT), background="Flat gray paper")),
        (SIGN, scene(("A sign", LEFT), ("Gilt letters", RIGHT, "Gru\u0308ße\n公司"))),
        ("a photo of a cup", scene(("A cup", LEFT), style=PHOTO)),
        ("a photo of a painting of a cup", scene(("A cup", LEFT), style=INK)),
        ("a cup, ink", scene(("A cup", LEFT), style=INK)),
        ("a tiny ant", scene(("A tiny ant", [500, 500, 540, 540]))),
    ],
)
def test_faithful_scenes_pass(prompt, drawn):
    assert faults(prompt, drawn) == []


@pytest.mark.parametrize(
    ("prompt", "drawn", "fault"),
    [
        (BOTH, scene(("A yellow bowl", LEFT), summary=BOTH), '"a white baseball glove" is missing'),
        (BOTH, scene(("A white bowl", LEFT), ("A white baseball glove", RIGHT)), '"a yellow bowl" is missing'),
        ("ink", scene(("A cup", LEFT), style=INK), '"ink" is missing'),
        ("three foxes", scene(("A fox", LEFT), ("A fox", RIGHT)), "2 elements, not 3"),
        ("a fox", scene(("A fox", LEFT), ("A fox", RIGHT)), "2 elements, not 1"),
        (SIGN, scene(("A sign", LEFT), ("Letters", RIGHT, "Gruße 公司")), "letter for letter"),
        ("a cup above a book", scene(("A cup", BOTTOM), ("A book", TOP)), "is not above"),
        ("a cup left of a book", scene(("A cup", TOP), ("A book", BOTTOM)), "transposed"),
        ('"Fresh Bread"', scene(("Letters", [0, 400, 900, 500], "Fresh Bread")), "transposed"),
        ("a cup and a book", scene(("A cup", LEFT), ("A book", LEFT)), "the same box"),
        ("a cup and a book", scene(("A cup", LEFT), ("A book", [0, 0, 5, 900])), "too thin"),
        ("water", scene(("Water", [10, 10, 100, 100])), "frame empty"),
        ("a photo of a cup", scene(("A cup", LEFT), style=INK), 'cannot have "art_style"'),
        ("an oil painting of a cup", scene(("A cup", LEFT), style=PHOTO), 'cannot have "photo"'),
        ("a cup", scene(("A cup", LEFT), background="Cream rag paper."), "copied"),
        ("a cup", scene(("A cup", LEFT), ("A heron", RIGHT)), "subject of a worked example"),
        ("a cup", scene(("A cup", LEFT), summary='A cup by the word "Marsh"'), "subject of a worked example"),
        ("a cup", scene(("A cup" + " on a saucer" * 9, LEFT)), "repeated"),
    ],
)
def test_unfaithful_scenes_are_refused_with_their_one_fault(prompt, drawn, fault):
    (found,) = faults(prompt, drawn)
    assert fault in found
