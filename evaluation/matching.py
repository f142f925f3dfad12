"""When two short answers are the same, apart from case, articles and punctuation."""

import re
import unicodedata

from corpus.words import NUMBER_WORDS

ARTICLES = ("a", "an", "the")
# "A" is a letter in "A, C", "A and C", "A B C" and "vitamin A pills".
ARTICLE = re.compile(r"(?:\b(?i:an|the)|(?:^\W*A|\ba)(?!\s+(?i:and|or|[a-z])(?![\w-])))\s+(?=\W?\w)")
DIGITS = {word: str(number) for number, word in enumerate(NUMBER_WORDS)} | {"none": "0"}
NUMBER = r"(?:(?<!\w)-)?\d*\.?\d+(?:[.:/]\d+)*\w*"  # -5, 3.5, 1/2, 3:30, 2nd
SIGN = r"(?<=[^\W\d])(?:#|-(?![\w-]))"  # of C# and O-
PIECE = re.compile(rf"(?P<number>{NUMBER})|(?P<word>\w+)|(?P<sign>{SIGN})|(?P<other>\S)")


def same_answer(reply: str, answer: str) -> bool:
    """One of the two may leave out a symbol, as 5 does for $5. But 5% is not $5."""
    if (symbols := symbols_in(reply)) and symbols_in(answer) not in (symbols, set()):
        return False
    if pieces_of(reply) == pieces_of(answer):
        return True
    may_open_with_a_letter = answer.startswith("A ") and not answer.endswith(".")  # "A minor", but not "A man."
    if may_open_with_a_letter and reply.casefold().partition(" ")[0] not in ARTICLES:
        return False
    return normalize(reply) == normalize(answer)


def normalize(answer: str) -> list[str]:
    return pieces_of(ARTICLE.sub(" ", answer))


def pieces_of(answer: str) -> list[str]:
    """Without case and punctuation, and with small numbers in digits.

    What changes the meaning stays: 3.5 is not 35, and C++ is not C.
    """
    text = plain_characters(answer).casefold()
    text = re.sub("\N{MINUS SIGN}|\\B\N{EN DASH}(?=\\S)", "-", text)
    text = "".join(c for c in text if unicodedata.category(c) != "Sc")  # so that -$5 keeps its sign
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", text)
    text = re.sub(r"(?<=\d)(?:,(?=\d{3}\b)|\.0+(?!\.?\w))", "", text)  # 1,000 and 5.00
    pieces = [found[0] for found in PIECE.finditer(text) if not found["other"] or has_meaning(found[0])]
    return [DIGITS.get(piece, piece) for piece in pieces] or answer.casefold().split()


def has_meaning(character: str) -> bool:
    """Mathematical and musical signs, and the marks that are vowels in scripts such as Devanagari."""
    return unicodedata.category(character) in ("Sm", "Mn", "Mc") or character in "♭♮"


def symbols_in(text: str) -> set[str]:
    """Currencies, percent, degrees, arrows and the like."""
    return {c for c in plain_characters(text) if c == "%" or unicodedata.category(c) in ("Sc", "So")}


def plain_characters(text: str) -> str:
    """One form for each character. An exponent is first set apart, or 10³ would become 103."""
    return unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[⁻⁰¹²³⁴-⁹])", "^", text))
