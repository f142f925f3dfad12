"""What a reply says, for benchmarks and examples alike. Reading never guesses: an unclear reply is unreadable (None).

A marked answer, such as <answer>B</answer> or \\boxed{B}, counts first, and the rest of the reply is then ignored.
Otherwise the reply is read as prose. choices.py does that for a question with options.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping

from evaluation.choices import DOUBT, after_verdicts, choices_in
from evaluation.words import normalize

MARKS = (
    re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE),
    re.compile(r"\\boxed\{(?:\\\w+\{)?([^{}]*)\}"),  # also \boxed{\text{B}}
    re.compile(r"""["']answer["']\s*:\s*["']([^"]*?)["']\s*[,}]""", re.IGNORECASE),  # in JSON
)
DECORATION = re.compile(r"</?s>|<\|\w+\|>|<end_of_utterance>|\*\*|`")  # control tokens and Markdown
# "No" is an answer when it stands alone or before a clause. In "with no potatoes" it is not.
NO = r"no(?=\s*(?:[^\w\s-]|$|-\s)|\s+(?:it|there|they|he|she|i|the|this|that|and|or|because)\b)"
YES_OR_NO = re.compile(rf"(?<![\w-])(yes(?![\w-])|{NO})", re.IGNORECASE | re.MULTILINE)


def after_rationale(reply: str) -> str:
    """The text baseline thinks aloud first. A rationale that never ends leaves no answer."""
    _, ended, answer = reply.partition("</think>")
    return answer if ended or reply.lstrip().startswith("<think>") else reply


def marked_answers(text: str) -> list[str]:
    """The innermost ones; the text itself if it has none."""
    for mark in MARKS:
        if found := mark.findall(text):
            return [answer for inside in found for answer in marked_answers(inside)]
    return [text.strip()]


def read(reply: str, answers_in: Callable[[str], set[str]]) -> str | None:
    text = DECORATION.sub("", unicodedata.normalize("NFKC", after_rationale(reply)))
    answers = {answer for part in marked_answers(text) for answer in answers_in(part)}
    return answers.pop() if len(answers) == 1 else None


def read_choice(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that a reply chooses. `options` maps capital letters to their texts."""
    return read(reply, lambda text: choices_in(text, options))


def read_yes_no(reply: str) -> str | None:
    def said(text: str) -> set[str]:
        return {word.lower() for word in YES_OR_NO.findall(text)}

    def answers_in(text: str) -> set[str]:
        stated = [rest for rest in after_verdicts(text) if YES_OR_NO.match(rest)]
        if stated:
            return {word for rest in stated for word in said(rest.splitlines()[0])}
        first = YES_OR_NO.search(text)
        is_hedged = first and DOUBT.search(re.split(r"[.,;:!?\n]", text[: first.start()])[-1])  # "I cannot say yes"
        return set() if is_hedged else said(text)

    return read(reply, answers_in)


def read_phrase(reply: str) -> str | None:
    """A free answer: the reply itself, less an opening such as "The answer is"."""

    def answers_in(text: str) -> set[str]:
        phrase = re.sub(r"(?i)^(?:the )?(?:final |correct )?answer(?: is\b:?|\s*:)\s*", "", text)
        return {phrase} if phrase else set()

    return read(reply, answers_in)


def same_answer(reply: str, answer: str) -> bool:
    return normalize(reply) == normalize(answer)
