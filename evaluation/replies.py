"""What a reply says, for benchmarks and examples alike. Reading never guesses: an unclear reply is unreadable (None).

A marked answer, such as <answer>B</answer> or \\boxed{B}, counts first, and the rest of the reply is then ignored.
Otherwise the reply is read as prose.
"""

import re
import string
from collections.abc import Callable, Mapping
from typing import NamedTuple

from corpus.words import phrases_in
from evaluation.matching import ARTICLES, normalize, pieces_of, plain_characters, same_answer

MARKS = (
    re.compile(r"<answer>((?:(?!</?answer>).)*)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE),
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"""["']answer["']\s*:\s*["']([^"]*?)["']\s*[,}]""", re.IGNORECASE),  # in JSON
)
DECORATION = re.compile(r"</?s>|<\|\w+\|>|<end_of_utterance>|\*\*|`")  # control tokens and Markdown
LATEX_FONT = re.compile(r"\\(?:text|math)\w*\{([^{}]*)\}")  # \text{B}
# "No" is an answer when it stands alone or before a clause. In "with no potatoes" it is not.
NO = r"no(?=\s*(?:[^\w\s-]|$|-\s)|\s+(?:it|there|they|he|she|i|the|this|that|and|or|because)\b)"
YES_OR_NO = re.compile(rf"(?<![\w-])(yes(?![\w-])|{NO})", re.IGNORECASE | re.MULTILINE)
ABOUT_YES = re.compile(r"(?i)\byes (?:is|would)\b")  # "Yes would be a mistake" does not say yes


def after_rationale(reply: str) -> str:
    """The text baseline thinks aloud first. A rationale that never ends leaves no answer."""
    _, ended, answer = reply.partition("</think>")
    return answer if ended or reply.lstrip().startswith("<think>") else reply


def marked_answers(text: str) -> list[str]:
    """The innermost ones; the text itself if it has none."""
    parts = [text]
    for mark in MARKS:
        parts = [inside for part in parts for inside in mark.findall(part) or [part]]
    return [part.strip() for part in parts]


def read(reply: str, answers_in: Callable[[str], set[str]]) -> str | None:
    text = LATEX_FONT.sub(r"\1", DECORATION.sub("", plain_characters(after_rationale(reply))))
    answers = {answer for part in marked_answers(text) for answer in answers_in(part)}
    return answers.pop() if len(answers) == 1 else None


def read_choice(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that a reply chooses. `options` maps capital letters to their texts."""
    return read(reply, lambda text: choices_in(text, options))


def read_yes_no(reply: str) -> str | None:
    return read(reply, yes_or_no_in)


def yes_or_no_in(reply: str) -> set[str]:
    def said(text: str) -> set[str]:
        return {word.lower() for word in YES_OR_NO.findall(text)}

    stated = [start for start in verdicts_in(reply) if YES_OR_NO.match(reply, start)]
    starts = stated or [found.start() for found in YES_OR_NO.finditer(reply)][:1]
    if not starts or any(is_hedged(reply[:start], reply[start:]) for start in starts):
        return set()
    is_taken_back = TAKEN_BACK.search(reply) and "yes" in said(reply)  # "No. That is wrong." stands by its no
    if is_taken_back or ABOUT_YES.search(reply):
        return set()
    if not stated:
        return said(reply)
    return said(after_last_turn(reply)).union(*(said(reply[start:].partition("\n")[0]) for start in stated))


def read_phrase(reply: str, answer: str) -> str | None:
    """A free answer: the reply itself, less an opening such as "The answer is". Unreadable if it only may be right."""

    def answers_in(text: str) -> set[str]:
        phrase = re.sub(r"(?i)^(?:the )?(?:final |correct )?answer(?: is\b:?|\s*:)\s*", "", text)
        return {phrase} if phrase else set()

    phrase = read(reply, answers_in)
    if phrase is None or same_answer(phrase, answer):
        return phrase
    # Words alone cannot tell whether "a brown dog" or "a hot dog" means "dog".
    has_its_words = set(normalize(answer)) <= set(pieces_of(phrase))
    return None if has_its_words else phrase


# Which options a reply in prose chooses. Each rule gives a set of letters, and the first that gives any decides.
# One letter is the answer. Several mean that the reply is torn between them, and so unreadable.

Options = Mapping[str, str]  # their texts, by capital letter

DOUBT = re.compile(
    r"""\b(not|never|neither|nor|none|cannot|unable|impossible|unclear|incorrect|wrong|false|except|unlikely)\b
      | \b(if|whether|or|less|least|than|instead|without)\b
      | \b(doubt(ful)?|unsure|rul(e[sd]?|ing)([ ]\S+){0,3}[ ]out|(eliminat|exclud|reject|discard|dismiss)\w+)\b
      | \b(absent|(is|are)[ ]missing|lacks?|hardly|nothing|nowhere|unlike|far[ ]from|anything[ ]but)\b
      | \b(mistaken?|distractor|misleading|tempting|worst)\b
      | \bno\b(?![ ]*([^\w ]|$))  # "no dog", but not "No, ..."
      | n['\u2019]t\b
      | \?""",
    re.VERBOSE | re.IGNORECASE,
)
CONDITION = re.compile(r"(?i)\b(if|unless|otherwise|suppos\w+|assuming)\b|\?$")
CLAUSE_END = re.compile(r"(?i)[,;:]|\b(?:so|therefore|thus|hence|but|because|since)\b")
TURN = re.compile(r"(?i)\b(?:but|however|wait|actually|correction|sorry|I mean|on second thought)\b|[.!?]\s+(?=no,)")
TAKEN_BACK = re.compile(  # at the reply's end: "... That is wrong."
    r"""(?ix) (?: \b(?:that|this|which|they)(?:[ ]is|[ ]are|['\u2019]s)[ ](?:wrong|incorrect|false|not[ ](?:true|right))
                | \b(?:or|(?:but|actually),?[ ]it[ ]is)[ ]not
              ) \W*\Z"""
)
VERDICT = re.compile(
    r"""\b(?:answer|(?:correct|right|best|final)[ ](?:choice|option))\b(?:[ ]is\b|[ ]would[ ]be\b|\s*:)[\s:"'\u201c]*
      | \b(?:is|be|choose|select|say):\s+  # "... the closer point is:",
        (?=.*\Z|(?<=\n)\()                 # before the last line, or one that opens with (B)""",
    re.VERBOSE | re.IGNORECASE,
)
OPENING_LETTER = re.compile(
    r"""(?i:option[ ]|choice[ ])?
        (?: [(\[]([A-Za-z])[)\]]               # (B), [b]
          | ([A-Z])(?:[.,):](?!\w)|(?=/|[ ]*$)) # B. or B, or B alone
        )""",
    re.VERBOSE,
)
LETTER_AFTER_VERDICT = re.compile(
    r"""(?i:option[ ]|choice[ ])?
        (?: ([A-Za-z])\W*$                           # b, with nothing after it
          | ([B-HJ-Z])(?![\w'-])                     # a capital that is no English word
          | (A)(?=["\u201d]|[ ](?:or|and|because|since|as)\b)  # A, where it is no article
        )""",
    re.VERBOSE,
)
FURTHER_LETTER = re.compile(
    r"""\(([A-Za-z])\)                                  # (A) ... (B)
      | ^(?:[,/&][ ]?|or[ ]|and[ ])?([A-Z])(?:\W*$|[,.)])  # A, B
      | \b(?:or|maybe)[ ]([A-Z])\b                      # A, or maybe B""",
    re.VERBOSE,
)
LETTER_IN_SENTENCE = re.compile(
    r"""\B\(([A-Za-z])\)                                        # (B)
      | \b(?i:option|choice|choose|select|pick)[ ]([A-Z])\b     # I choose B
      | ^([A-Z])[ ]is[ ](?:correct|right)\b                     # B is correct
      | \b(?i:it[ ]is|it['\u2019]s)[ ]([A-Z])\W*$               # It is B.""",
    re.VERBOSE,
)
LETTER_PUT_FORWARD = re.compile(  # "I choose (B)", but not "I would skip (B)"
    r"""(?: ^ | [,:] | \b(?:so|therefore|thus|hence|that|think|believe)\b  # it opens a clause,
          | \b(?:is|be|it['\u2019]s|likely|probably)\b                     # or follows a verb of being
          | \b(?:choose|select|pick|say|go[ ]with)\b                       # or of choosing
        ) \W* (?:option[ ]|choice[ ])? \(? ([A-Z])\b""",
    re.VERBOSE | re.IGNORECASE,
)
# There are endless ways to reject a letter, as in "(A) is a trap". So what is said of one must be known to approve.
SAID_OF_A_LETTER = re.compile(
    r"""(?: ^ | \b(?i:so|therefore|thus|hence|that|think|believe),?[ ] )
        (?: (?i:option|choice)[ ]\(?[A-Z]\)? | \([A-Z]\) ) [ ]
        ( (?:is|was|would|can|could|seems|appears|looks|sounds|makes|fails|contradicts)\b .* )""",
    re.VERBOSE,
)
APPROVAL = re.compile(r"(?i)\b(correct|right|true|best|better|closer|closest|most|more|answer|fit|match)")
LONE_CAPITAL = re.compile(r"(?<!^)\bA\b|\b[B-HJ-Z]\b(?![+#])|^A(?= (?:is|or|and)\b)")  # not in "A dog" or "C#"
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
# "One" is a count in "there is one dog", but not in "each one", "the red one" or "one of them".
PRONOUN_ONE = re.compile(r"(?i)\b(?!(?:is|are|be|has|have|see|shows?|only|just|exactly)\b)(\w+) one\b|\bone of\b")
CONCLUSION = re.compile(
    r"""(?ix) ^(so|therefore|thus|hence|overall|in[ ]conclusion)\b
      | \bis[ ]the[ ](correct|right|best)[ ](answer|choice|option)\b"""
)


def choices_in(reply: str, options: Options) -> set[str]:
    """A reply that takes a turn, as in "A. Wait, it is B.", and then names other options must choose the same again."""
    letters = by_first_rule(reply, options)
    # With an option such as "Incorrect", "This is incorrect." chooses it and takes nothing back.
    is_a_denial = any(DOUBT.search(options[letter]) or normalize(options[letter]) == ["no"] for letter in letters)
    if TAKEN_BACK.search(reply) and not is_a_denial:
        return set()
    worded_with_a_turn = {letter for letter in letters if TURN.search(options[letter])}  # "small but red"
    later = after_last_turn(without_own_words(reply, worded_with_a_turn, options))
    named_later = {letter for sentence in sentences_of(later, options) for letter in sentence.mentioned}
    return letters if named_later <= letters or by_first_rule(later, options) == letters else set()


def by_first_rule(reply: str, options: Options) -> set[str]:
    for rule in (nothing_else, stated, on_the_last_line, opened_with, said_yes_or_no, argued_for):
        if letters := rule(reply, options):
            return letters if letters <= options.keys() else set()
    return set()


def nothing_else(reply: str, options: Options) -> set[str]:
    """The reply is a letter, or an option's text."""
    if letter := bare_letter(reply, options):
        return letter
    for plain in (str.strip, lambda text: text.casefold().strip(" ."), normalize):  # the closest spelling decides
        spelled = {letter for letter, text in options.items() if text and plain(text) == plain(reply)}
        if spelled and (plain is not normalize or not opening(reply, options)):  # in "(A) dog", A is no article
            return spelled
    return set()


def stated(reply: str, options: Options) -> set[str]:
    """ "The answer is B". The reasons that follow may go through the other options, so only one more line is read."""
    letters = set[str]()
    for start in verdicts_in(reply):
        first, *later = reply[start:].splitlines()[:2] or [""]
        if chosen := opening(first, options, after_verdict=True):
            if is_hedged(reply[:start], without_own_words(first, chosen, options)):
                return set(options)
            letters |= chosen.union(*(opening(line, options) for line in later))
    return letters


def on_the_last_line(reply: str, options: Options) -> set[str]:
    """ "B" or "B. dog" alone, after the reasoning. The same form on an earlier line makes the reply a list."""
    *earlier, last = reply.splitlines() or [""]
    if chosen := bare_letter(last, options):
        return chosen.union(*(bare_letter(line, options) for line in earlier))
    if chosen := letter_and_text(last, options):
        return chosen.union(*(letter_and_text(line, options) | opening(line, options) for line in earlier))
    return set()


def opened_with(reply: str, options: Options) -> set[str]:
    """ "(B) dog, because ...". A reply that goes on to list other options has chosen none."""
    lines = [opening(line, options) for line in reply.splitlines()]
    return set().union(*lines) if lines and lines[0] else set()


def said_yes_or_no(reply: str, options: Options) -> set[str]:
    """With Yes and No as options, "No, it is not" is no doubt but a choice. It is read as for a yes-or-no question."""
    first_words = {letter: "".join(normalize(text)[:1]) for letter, text in options.items()}
    said = yes_or_no_in(reply) if {"yes", "no"} <= set(first_words.values()) else set()
    chosen = {letter for letter, word in first_words.items() if word in said}
    return chosen | letters_of(LETTER_IN_SENTENCE, reply) if chosen else set()


def argued_for(reply: str, options: Options) -> set[str]:
    """The options that the reply names without any doubt: in its conclusion if it has one, or else anywhere."""
    sentences = sentences_of(reply, options)
    deciding = [sentence for sentence in sentences if CONCLUSION.search(sentence.text) and sentence.named]
    lettered = [sentence for sentence in sentences if sentence.lettered]
    if not deciding and lettered and lettered[0] in (sentences[0], sentences[-1]):
        deciding = lettered
    if not deciding:
        deciding = [sentence for sentence in sentences if sentence.mentioned]
        counts = [letter for sentence in deciding for letter in sentence.named if is_number(options.get(letter, ""))]
        if counts and len(set(filter(is_number, terms(reply).split()))) > 1:
            return set()  # "Seven dogs stand in 2 rows" does not choose 2, even if 7 is no option
    if not any(sentence.named for sentence in deciding) or any(sentence.in_doubt for sentence in deciding):
        return set()
    return {letter for sentence in deciding for letter in sentence.mentioned}


def is_number(text: str) -> bool:
    return terms(text).isdecimal()


def verdicts_in(reply: str) -> list[int]:
    """Where each answer starts that follows words such as "The answer is"."""
    return [found.end() for found in VERDICT.finditer(reply)]


def is_hedged(lead_in: str, answer: str) -> bool:
    """Whether an answer is denied by the words that lead up to it, or stands in a condition or a question."""
    before = SENTENCE_END.split(lead_in)[-1].rstrip(" :")
    own, *later = CLAUSE_END.split(SENTENCE_END.split(answer, maxsplit=1)[0])
    is_conditional = CONDITION.search(before + own) or CONDITION.match("".join(later).lstrip())
    return bool(is_conditional or DOUBT.search(CLAUSE_END.split(before)[-1]))


def after_last_turn(reply: str) -> str:
    _, *later = TURN.split(reply)
    return later[-1].lstrip(" ,.:") if later else ""


def bare_letter(text: str, options: Options) -> set[str]:
    found = re.fullmatch(r"[^\w+#]*([A-Za-z])[^\w+#]*", text)  # C++ and C# are no letters
    return {found[1].upper()} & options.keys() if found else set()


def letter_and_text(line: str, options: Options) -> set[str]:
    """A line that is a letter and an option's text, such as "(b) dog". If they disagree, it gives both."""
    found = re.fullmatch(r"\W*(?i:option )?([A-Za-z])[.):\]](.+)", line)
    if not (found and (spelled := spelled_by(found[2], options))):
        return set()
    letter = found[1].upper()
    return {letter} if letter in spelled else {letter} | spelled


def spelled_by(words: str, options: Options) -> set[str]:
    return {letter for letter, text in options.items() if text and normalize(words) == normalize(text)}


def letters_of(pattern: re.Pattern[str], text: str) -> set[str]:
    return {"".join(groups).upper() for groups in pattern.findall(text)}


def opening(line: str, options: Options, after_verdict: bool = False) -> set[str]:
    """The letter in "(B) red" or "B. red"; with it, those that put it in doubt: "(A) or (B)", "(A) <B's text>"."""
    line = line.strip()
    found = OPENING_LETTER.match(line) or (LETTER_AFTER_VERDICT.match(line) if after_verdict else None)
    letter = "".join(found.groups("")).upper() if found else ""
    if not found or letter not in options:
        return set()
    rest = SENTENCE_END.split(line[found.end() :].lstrip(' .:"'))[0]
    spelled = spelled_by(rest, options)
    if letter in spelled:
        return {letter}
    clause = without_own_words(CLAUSE_END.split(rest)[0], {letter}, options)
    goes_on = rest[:1].islower()  # "(A) is wrong" is about the letter, and "A. It is no dog." gives a reason
    if DOUBT.search(clause) if goes_on else DOUBT.match(clause):
        return set(options)
    if goes_on and not after_verdict:
        if lacks_approval(SENTENCE_END.split(line)[0], options):
            return set(options)
        spelled |= Sentence.read(line, options).mentioned  # "(A) is tempting. It is a dog."
    return {letter} | spelled | (letters_of(FURTHER_LETTER, rest) & options.keys())


class Sentence(NamedTuple):
    text: str
    lettered: set[str]  # options given by a letter that can be nothing else: "(B)", "option B"
    named: set[str]  # options that it puts forward, by their letter or by their text
    mentioned: set[str]  # those, and any that it may mean: "skip (A)", a lone capital
    in_doubt: bool

    @classmethod
    def read(cls, text: str, options: Options) -> "Sentence":
        lettered = letters_of(LETTER_IN_SENTENCE, text)
        named = letters_of(LETTER_PUT_FORWARD, text) & lettered | texts_in(text, options)
        mentioned = named | lettered | (options.keys() & LONE_CAPITAL.findall(text))
        in_doubt = DOUBT.search(without_own_words(text, named, options)) or lacks_approval(text, options)
        return cls(text, lettered, named, mentioned, bool(in_doubt))


def lacks_approval(sentence: str, options: Options) -> bool:
    """Whether it says something of a letter that neither approves of it nor gives an option's text."""
    found = SAID_OF_A_LETTER.search(sentence)
    return bool(found and not APPROVAL.search(found[1]) and not texts_in(found[1], options))


def texts_in(text: str, options: Options) -> set[str]:
    """The options whose texts it holds."""
    phrases = {letter: words for letter in options if (words := terms(options[letter])) not in ("A", "I")}
    return phrases_in(terms(text), phrases)


def without_own_words(text: str, letters: set[str], options: Options) -> str:
    """The "not" of an option such as "Not open" is no doubt, but that of "there is no dog" is."""
    for own in sorted({options.get(letter, "").strip(" .").lower() for letter in letters} - {"", "no", "none"}):
        text = re.sub(rf"(?i)(?<!\w){re.escape(own)}(?!\w)", "this", text)
    return text


def sentences_of(reply: str, options: Options) -> list[Sentence]:
    return [Sentence.read(text, options) for text in SENTENCE_END.split(reply)]


def terms(text: str) -> str:
    """Words without case and articles, except that a lone capital stays: "Point A" is not "point"."""
    found: list[str] = []
    for word in PRONOUN_ONE.sub(r"\1 it", text).split():
        capital = re.fullmatch(r"[^\w+#]*([A-Z])[^\w+#]*", word)
        found += [capital[1]] if capital else normalize(word)
    return " ".join(term for term in found if term not in ARTICLES)


def options_in(question: str) -> dict[str, str]:
    """The options that a question lists, as "(A) cat", "A. cat" or "A) cat", on lines of their own or on one."""
    for label in (r"(?m)^[ \t]*\(?([A-Za-z])[.):]\s", r"(?<!\S)\(([A-Za-z])\)\s", r"(?<!\S)([A-Z])[.)]\s"):
        _, *parts = re.split(label, question)
        letters = "".join(parts[::2]).upper()
        if len(letters) > 1 and string.ascii_uppercase.startswith(letters):
            texts = (text.strip().partition("\n")[0].strip() for text in parts[1::2])
            return dict(zip(letters, texts, strict=True))
    return {}
