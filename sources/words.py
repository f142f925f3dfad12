"""The little English that writing questions and their wrong options needs."""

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
)
SPELLINGS = {"grey": "gray", "wooden": "wood", "metallic": "metal"}


def alike(a: str, b: str) -> bool:
    first, second = ({word.removesuffix("s") for word in text.lower().split()} - {"a", "an", "the"} for text in (a, b))
    groups = ({word.removesuffix("s") for word in group} for group in ALIKE)
    return bool(first & second) or any(first & group and second & group for group in groups)
