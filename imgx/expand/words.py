"""The little English that reading a prompt takes: word lists, and plurals."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve"
NUMBERS = {word: number for number, word in enumerate(_NUMBER_WORDS.split(), 1)}
COLOURS = _words("red orange yellow green blue purple pink brown black white gray grey")
DETERMINERS = _words("a an the some several many few each every another both its his her their my our your no")
NEGATIONS = _words("no not without never nor")
# Words that stand between subjects and belong to none.
LINKS = NEGATIONS | _words(
    """aboard about above across after against all along alongside also amid among and are around as astride at atop
    be because been before behind being below beneath beside between beyond but by can could did do does doesn't down
    during except for from has have he here him how i if in inside instead into is isn't it it's itself just like near
    next of off on only onto or other out outside over past she so than that them there these they this those through
    to together too toward towards under underneath up upon very was we were what when where which while who whose will
    with within you asleep awake away made shown seen drawn written worn held hung built says say reads shows wears
    holds sits stands lies looks wearing holding playing riding eating drinking reading carrying driving chasing using
    making depicting showing featuring containing saying breathing watching catching throwing pulling pushing
    writes spells spelling labeled labelled titled"""
)
# Nouns that say how or where something is shown, and are not themselves things to show.
FRAMING = _words(
    """photo photograph picture image painting drawing illustration sketch portrait render rendering view close-up
    closeup shot scene style art lens left right top bottom front back middle center centre side corner foreground
    distance word text letter phrase pair couple group bunch row one"""
)
# Those of them that another noun makes into a thing, as in "a store front", and the words that do not.
PARTS = _words("front corner center centre top")
POSITIONS = FRAMING | DETERMINERS | _words("upper lower far exact opposite top-left top-right bottom-left bottom-right")
PHOTOS = _words("photo photograph")
ARTWORKS = _words("painting drawing illustration sketch cartoon watercolor watercolour linocut woodcut")
BACKDROPS = _words("background backdrop")
PLACES = _words("sky field forest beach desert street city park ocean sea space night sunset sunrise snow room")
NOUNS_LIKE_VERBS = _words("building painting drawing ceiling wedding pudding dumpling duckling lightning earring")

_IRREGULAR = {
    "men": "man", "women": "woman", "children": "child", "people": "person", "mice": "mouse", "geese": "goose",
    "feet": "foot", "teeth": "tooth", "knives": "knife", "leaves": "leaf", "scarves": "scarf",
    "loaves": "loaf", "buses": "bus", "tomatoes": "tomato", "potatoes": "potato", "cookies": "cookie", "skis": "ski",
}  # fmt: skip
WORD = re.compile(r"\w+(?:[-'\u2019]\w+)*")


def singular(word: str) -> str:
    if word.lower() in _IRREGULAR:
        return _IRREGULAR[word.lower()]
    for plural, ending in (
        (r"(?<=\w\w)ies$", "y"),
        (r"(?<=hel|wol|hal|cal)ves$", "f"),
        (r"(?<=ch|sh|ss|\wx)es$", ""),
        (r"(?<=\w[^siu'])s$", ""),
    ):
        if re.search(plural, word):
            return re.sub(plural, ending, word)
    return word


def stem(word: str) -> str:
    """One spelling for a word's plural, possessive and capitalised forms."""
    return singular(re.sub(r"['\u2019]s$", "", word.casefold())).replace("grey", "gray")


def stems(text: str) -> set[str]:
    """The stems of a text's words, and of the parts of its hyphenated ones."""
    return {stem(part) for word in WORD.findall(text) for part in (word, *word.split("-"))}
