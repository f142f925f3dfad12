"""What a reply says. Reading never guesses: a reply that names no option, or several, is unreadable (None)."""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from data import phrases_in

SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
DOUBT = re.compile(
    r"(?i)\b(not|never|neither|nor|none|cannot|unable|impossible|unclear|incorrect|wrong|false|except|unlikely|if|"
    r"whether|or|less|least|than|instead|without|no(?! *([^\w ]|$)))\b|n['\u2019]t\b|\?"
)
VERDICT = re.compile(
    r"(?i)\b(?:answer|(?:correct|right|best|final) (?:choice|option))\b(?: is\b| would be\b|\s*:)[\s:]*"
    r"|\b(?:is|be):\s+(?=.*\Z)"  # "... the closer point is:" before the last line
)
CONCLUSION = re.compile(r"(?i)(so|therefore|thus|hence)\b")


def after_rationale(reply: str) -> str:
    """The text baseline thinks aloud first. A rationale that never ends leaves no answer."""
    _, ended, answer = reply.partition("</think>")
    return answer if ended or reply.lstrip().startswith("<think>") else reply


def normalize(answer: str) -> list[str]:
    """An answer's words without case, articles and punctuation. "A" alone is an option's letter, and 3.5 is not 35."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", answer).casefold())
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    words = re.findall(r"(?:(?<!\w)-)?\d*\.?\d+(?:\.\d+)?\w*|\w+", text)
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def same_answer(reply: str, answer: str) -> bool:
    return normalize(reply) == normalize(answer)


def read_yes_no(reply: str) -> str | None:
    said = {"yes", "no"} & set(re.findall(r"\w+(?:-\w+)*", reply.casefold()))
    return said.pop() if len(said) == 1 else None


def read_choice(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that a reply chooses. `options` maps capital letters to their texts."""
    reply = re.sub(r"</?s>|\*\*|</?answer>", "", reply).strip()
    if (bare := re.fullmatch(r"\W*([A-Za-z])\W*", reply)) and bare[1].upper() in options:
        return bare[1].upper()
    for plain in (str.strip, lambda text: text.casefold().strip(" ."), normalize):  # "C" and "C++" may both be options
        spelled = {letter for letter, text in options.items() if text and plain(text) == plain(reply)}
        if spelled and (plain is not normalize or not opening(reply, options)):  # in "(A) dog", A is no article
            return only(spelled)

    # A verdict that the reply states counts first, then an option that it opens with, then its prose.
    verdicts = [reply[found.end() :] for found in VERDICT.finditer(reply)]
    if stated := {letter for text in verdicts for letter in listed(text, options, stated=True)}:
        return only(stated)
    if opened := listed(reply, options):
        return only(opened)
    sentences = [(text, mentions(text, options)) for text in SENTENCE_END.split(reply)]
    concluding = [(text, named) for text, named in sentences if CONCLUSION.match(text) and named.sure]
    lettered = [(text, named) for text, named in sentences if named.marked]
    if not concluding and lettered and lettered[0] in (sentences[0], sentences[-1]):
        concluding = lettered
    naming = concluding or [(text, named) for text, named in sentences if named.sure or named.possible]
    if not any(named.sure for _, named in naming) or any(DOUBT.search(text) for text, _ in naming):
        return None
    chosen = only({letter for _, named in naming for letter in named.sure | named.possible})
    return chosen if chosen in options else None


def only(letters: set[str]) -> str | None:
    return min(letters) if len(letters) == 1 else None


def listed(text: str, options: Mapping[str, str], stated: bool = False) -> set[str]:
    """What a text opens with. If it goes on to list other options, it has chosen none."""
    first, *later = text.splitlines() or [""]
    if stated:  # the reasons that follow a verdict may well go through the other options
        later = later[:1]
    opened = opening(first, options, stated)
    return opened and opened.union(*(opening(line.strip(), options) for line in later))


def opening(text: str, options: Mapping[str, str], stated: bool = False) -> set[str]:
    """The letter in "(B) red" or "B. red"; with it, those that put it in doubt: "(A) or (B)", "(A) <B's text>"."""
    unmarked = r"|([B-HJ-Z])(?![\w'-])|(A)(?= (?:or|and|because|since|as)\b)" if stated else ""
    found = re.match(
        rf"(?i:option |choice )?(?:[(\[]([A-Za-z])[)\]]|([A-Z])(?:[.,):](?!\w)|(?=/| *$|\n)){unmarked})", text
    )
    letter = "".join(found.groups("")).upper() if found else ""
    if not found or letter not in options:
        return set()
    rest = re.split(r"(?<=[.!?])\s|\n", text[found.end() :].lstrip(" .:"))[0]
    if options[letter] and same_answer(rest, options[letter]):
        return {letter}
    if re.match(r"(?i)(is|was|would be)( not\b|n't| wrong| incorrect)", rest):
        return set(options)
    others = {other for other, words in options.items() if words and same_answer(rest, words)}
    also = re.findall(r"\(([A-Za-z])\)|^(?:[,/&] ?|or |and )?([A-Z])(?:\W*$|[,.)])|\b(?:or|maybe) ([A-Z])\b", rest)
    return {letter} | others | ({"".join(other).upper() for other in also} & options.keys())


class Named(NamedTuple):
    marked: set[str]  # by a letter that can be nothing else: "(B)", "option B"
    sure: set[str]  # those, and by the option's text
    possible: set[str]  # by a lone capital


def mentions(sentence: str, options: Mapping[str, str]) -> Named:
    pattern = r"\B\(([A-Za-z])\)|\b(?i:option|choice|choose|select|pick) ([A-Z])\b|^([A-Z]) is (?:correct|right)\b"
    marked = {"".join(found).upper() for found in re.findall(pattern, sentence)}
    texts = {letter: words for letter, text in options.items() if (words := " ".join(terms(text))) not in ("A", "I")}
    sure = marked | phrases_in(" ".join(terms(sentence)), texts)
    capitals = re.findall(r"(?<!^)\bA\b|\b[B-HJ-Z]\b|^A(?= (?:is|or|and)\b)", sentence)  # but not "A dog ..."
    return Named(marked, sure, options.keys() & capitals)


def terms(text: str) -> list[str]:
    """Words without case and articles, except that a lone capital stays: "Point A" is not "point"."""
    found: list[str] = []
    for word in text.split():
        capital = re.fullmatch(r"\W*([A-Z])\W*", word)
        found += [capital[1]] if capital else normalize(word)
    return [term for term in found if term not in ("a", "an", "the")]
