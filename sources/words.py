"""The little English that writing questions and their wrong options needs."""

import re

COLORS = {"black", "blue", "brown", "cyan", "gray", "green", "orange", "pink", "purple", "red", "white", "yellow"}
MATERIALS = {"brick", "concrete", "glass", "leather", "metal", "paper", "plastic", "rubber", "stone", "textile", "wood"}
PEOPLE = {"person", "people", "man", "men", "woman", "women", "boy", "girl", "child", "kid", "guy", "lady", "player"}
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
PREPOSITIONS = {"on", "in", "at", "under", "above", "below", "over", "behind", "next to", "in front of", "around"}

# Words that one picture could fairly be given, so that neither is a wrong option for the other.
ALIKE = (
    PEOPLE,
    {"gray", "grey", "silver"},
    {"brown", "tan", "beige"},
    {"yellow", "gold", "blond"},
    {"blue", "cyan"},
    {"sofa", "couch"},
    {"bike", "bicycle", "motorcycle"},
    {"table", "desk"},
    {"cup", "mug", "glass"},
    {"street", "road", "pavement", "sidewalk"},
    {"hat", "cap"},
    {"jacket", "coat"},
    {"sea", "ocean", "water"},
    {"grass", "field", "ground"},
    {"tv", "television"},
    {"plane", "airplane"},
    {"car", "truck", "van"},
    {"bag", "handbag", "backpack", "suitcase"},
)
SPELLINGS = {"grey": "gray", "wooden": "wood", "metallic": "metal"}
PLURALS = {
    **{word: word for word in ("sheep", "fish", "deer", "people", "men", "women", "children")},
    **{"person": "people", "man": "men", "woman": "women", "child": "children", "foot": "feet", "tooth": "teeth"},
    **{"mouse": "mice", "knife": "knives", "leaf": "leaves", "shelf": "shelves", "tomato": "tomatoes"},
}
UNCOUNTED = {"skis", "scissors", "glasses", "pants", "shoes", "gloves", "broccoli"}  # one box may hold a pair or a heap


def verb(name: str) -> str:
    is_plural = name.endswith("s") and not name.endswith(("ss", "us")) or name in ("people", "men", "women")
    return "are" if is_plural else "is"


def plural(name: str) -> str:
    *start, last = name.split()
    if last in PLURALS or verb(last) == "are":
        return " ".join([*start, PLURALS.get(last, last)])
    if re.search("[^aeiou]y$", name):
        return f"{name[:-1]}ies"
    return f"{name}es" if name.endswith(("s", "x", "ch", "sh")) else f"{name}s"


def indefinite(name: str) -> str:
    """ "a cup", "an apple" or "any skis"."""
    if verb(name) == "are" or name in UNCOUNTED:
        return f"any {name}"
    return f"an {name}" if name[0] in "aeiou" else f"a {name}"


def alike(a: str, b: str) -> bool:
    first, second = ({word.removesuffix("s") for word in text.lower().split()} - {"a", "an", "the"} for text in (a, b))
    groups = ({word.removesuffix("s") for word in group} for group in ALIKE)
    return bool(first & second) or any(first & group and second & group for group in groups)
