"""Finding a name in a text, as whole words, in the singular or the plural."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

# A word is letters and digits, with their accents and vowel marks. In scripts without spaces, each character is one.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao, Japanese, Chinese, Korean
MARKS = "\u0300-\u036f\u0900-\u0963\u0980-\u0dff"  # accents, and the scripts of India
WORD = rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{MARKS}])+"
FILLERS = {"a", "an", "the", "to", "of"}
NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
IRREGULAR_PLURALS = {
    **{"person": "people", "man": "men", "woman": "women", "child": "children", "foot": "feet", "tooth": "teeth"},
    **{"mouse": "mice", "goose": "geese", "ox": "oxen", "cactus": "cacti", "tomato": "tomatoes", "potato": "potatoes"},
    **{"knife": "knives", "leaf": "leaves", "shelf": "shelves", "loaf": "loaves", "calf": "calves", "wolf": "wolves"},
    **{"scarf": "scarves", "hoof": "hooves", "half": "halves", "mango": "mangoes", "bookshelf": "bookshelves"},
}


class Spelling(NamedTuple):
    """What counts as one word. A run that an earlier release began keeps that release's, and so keeps its targets."""

    word: str = WORD  # a regular expression
    irregular: frozenset[str] = frozenset(IRREGULAR_PLURALS)  # the singulars whose irregular plural is known


SPELLING = Spelling()


def named(phrases: Iterable[str], text: str, spelling: Spelling = SPELLING, verbs: bool = False) -> set[str]:
    """The phrases that the text holds, in the singular or the plural; with `verbs`, with or without "-ing"."""
    reduce = verb_stems if verbs else stems
    return phrases_in(reduce(text, spelling), {phrase: reduce(phrase, spelling) for phrase in phrases})


@lru_cache(maxsize=65_536)
def stems(text: str, spelling: Spelling = SPELLING) -> str:
    """Words as they are compared, so that "Buses" matches "bus", and "left of" matches "to the left of"."""
    singular = {IRREGULAR_PLURALS[word]: word for word in spelling.irregular}
    text = " ".join(singular.get(w, w) for w in re.findall(spelling.word, text.casefold()) if w not in FILLERS)
    text = re.sub(r"(?<=\w\w[^s\W])s\b", "", text)  # cups -> cup, but glass and bus stay
    text = re.sub(r"ie\b", "y", text)  # ponie(s) -> pony
    return re.sub(r"(?<=\w[sxzh])e\b", "", text)  # boxe(s) -> box


@lru_cache(maxsize=65_536)
def verb_stems(text: str, spelling: Spelling) -> str:
    return re.sub(r"(?<=\w{3})(ing|e)\b", "", stems(text, spelling))  # riding, ride(s) -> rid


def phrases_in(text: str, phrases: dict[str, str]) -> set[str]:
    """The keys of the phrases that stand as whole words. A longer one hides its parts: "coffee table" is no "table"."""
    present = {words for words in phrases.values() if words and words in text}
    rest, found = f" {text} ", set()
    for words in sorted(present, key=lambda words: (-len(words), words)):
        while f" {words} " in rest:
            rest = rest.replace(f" {words} ", " | ")
            found.add(words)
    return {key for key, words in phrases.items() if words in found}
