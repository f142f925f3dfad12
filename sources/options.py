"""Wrong options for a question, so that it can be asked as multiple choice."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from data import named
from sources.words import COLORS, MATERIALS, NUMBERS, ORDINALS, alike

OPTIONS = 4
WHICH_OBJECT = "which object"  # the family of questions that choose among their own objects
CLOSED = (
    {"yes", "no"},
    {"left", "right"},
    {"top", "bottom"},
    {"above", "below"},
    {"large", "small"},
    {"larger", "smaller"},
    {"cube", "sphere", "cylinder"},
    COLORS,
    MATERIALS,
)
CLEVR_COLORS = {"gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"}


def family_of(record: dict[str, Any]) -> str:
    return f"{record.get('source')} {record.get('family') or ' '.join(record['question'].lower().split()[:4])}"


class Options:
    """Wrong options are of the answer's own sort: from its closed class, or else answers to questions like it.

    They are drawn as often as they are right, so that a common answer is no likelier to be the right option.
    """

    def __init__(self, records: Iterable[dict[str, Any]]) -> None:
        self.families: dict[str, Counter[str]] = defaultdict(Counter)
        self.answers: Counter[str] = Counter()
        for record in records:
            self.answers[record["answer"]] += 1
            if not any(record["answer"] in words for words in CLOSED):
                self.families[family_of(record)][record["answer"]] += 1

    def pool(self, record: dict[str, Any], rng: random.Random) -> list[str]:
        """Candidates, with repeats."""
        answer, question = record["answer"], record["question"].splitlines()[0]
        if record.get("family") == WHICH_OBJECT:
            return [thing["name"] for thing in record["objects"]]
        if re.fullmatch(rf"the ({'|'.join(ORDINALS)}) image", answer):
            return [f"the {word} image" for word in ORDINALS[: len(record["images"])]]
        if answer.isdecimal() and len(answer) < 5 or answer in NUMBERS:
            number = NUMBERS.index(answer) if answer in NUMBERS else int(answer)
            first = max(0, number - rng.randrange(OPTIONS))  # consecutive numbers, with the answer in any place
            return [
                NUMBERS[n] if answer in NUMBERS and n < len(NUMBERS) else str(n) for n in range(first, first + OPTIONS)
            ]
        words = next((words for words in CLOSED if answer in words), None)
        if record.get("family") == "clevr":
            if words is COLORS:
                words = CLEVR_COLORS
            elif words is MATERIALS:
                words = {"rubber", "metal"}
        counts = {word: self.answers[word] + 1 for word in sorted(words)} if words else self.families[family_of(record)]
        if " or " in question and named([answer], question):  # it brings its own options
            after = question.rpartition(" or ")
            return sorted(named(counts, " ".join([*after[0].split()[-2:], *after[2].split()[:3]])))
        drawn = rng.choices(list(counts), list(counts.values()), k=10 * OPTIONS)
        if words:
            return drawn + rng.sample(list(counts), len(counts))
        return [option for option in drawn if not named([option], question)]

    def wrong(self, record: dict[str, Any], rng: random.Random) -> list[str]:
        """Up to three; none if nothing plausible is known. None is true of an object in the example."""
        answer, chosen = record["answer"], list[str]()
        true = {word for o in record.get("objects") or () for word in (o["name"], *(o.get("attributes") or ()))}
        exact = answer.endswith(" image") or record.get("family") in ("clevr", WHICH_OBJECT)
        for option in dict.fromkeys(self.pool(record, rng)):
            fair = exact or not (option in true or any(alike(option, other) for other in (answer, *chosen)))
            if option != answer and fair and len(chosen) < OPTIONS - 1:
                chosen.append(option)
        return chosen
