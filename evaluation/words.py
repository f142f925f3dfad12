"""An answer's words, as they are compared."""

import re
import unicodedata

ARTICLES = ("a", "an", "the")
NUMBER = r"(?:(?<!\w)-)?\d*\.?\d+(?:[.:/]\d+)*\w*"  # -5, 3.5, 1/2, 3:30, 2nd
SIGN = r"(?<=[^\W\d])(?:#|-(?![\w-]))"  # of C# and O-
PIECE = re.compile(rf"(?P<number>{NUMBER})|(?P<word>\w+)|(?P<sign>{SIGN})|(?P<other>\S)")


def normalize(answer: str) -> list[str]:
    """Without case, articles and punctuation. What changes the meaning stays: 3.5 is not 35, and C++ is not C."""
    text = unicodedata.normalize("NFKC", answer).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)  # 1,000
    pieces = [found[0] for found in PIECE.finditer(text) if not found["other"] or has_meaning(found[0])]
    # Only before a word is "a" an article. In "vitamin A" and "A+" it is not.
    following = [*pieces[1:], ""]
    words = [piece for piece, after in zip(pieces, following, strict=False) if not is_article(piece, after)]
    return words or text.split()


def has_meaning(character: str) -> bool:
    """Mathematical signs, and the marks that are vowels in scripts such as Devanagari."""
    return unicodedata.category(character) in ("Sm", "Mn", "Mc")


def is_article(word: str, following: str) -> bool:
    return word in ARTICLES and following[:1].isalnum()
