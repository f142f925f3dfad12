"""The scores that `make demo` prints for a toy run: accuracy by T and by the trail's length, and under `swap`.

    python -m experiments.demo out/toy

eval.py gives the same figures, with their intervals and many more.
"""

import argparse
import statistics
from pathlib import Path

from common.console import run_command
from evaluation import benchmarks
from evaluation.answerer import Answerer, make_prompts
from evaluation.interventions import Condition
from evaluation.loop import answer_all
from runs import SavedModel
from toy.scenes import HOPS, SHAPES, kind_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder of a finished toy run")
    run = parser.parse_args().run
    answerer = Answerer(SavedModel(str(run)), batch_size=256, max_new_tokens=3)
    each_T = sorted({2, 4, 6, answerer.T, 16})
    own, swapped = Condition(answerer.T, "none"), Condition(answerer.T, "swap")
    conditions = [*(Condition(T, "none") for T in each_T), swapped]

    questions = benchmarks.read("examples", run / "held_out.jsonl", images=True)
    lengths = [hops for hops in HOPS if any(kind_of(hops) in question.subsets for question in questions)]
    prompts = make_prompts(questions, answerer.prompter, max(each_T))
    answered = answer_all(answerer, {"examples": prompts}, conditions, run / "predictions")

    def accuracy(condition: Condition, hops: int | None = None) -> float:
        _, records = answered["examples", condition]
        asked = [question for question in questions if hops is None or kind_of(hops) in question.subsets]
        return 100 * statistics.fmean(records[question.key]["right"] for question in asked)

    print(f"Percent right of {len(questions)} held-out questions. Each latent step follows one more arrow.\n")
    print("    hops" + "".join(f"{hops:5}" for hops in lengths) + "     all")
    for T in each_T:
        condition = Condition(T, "none")
        by_hops = "".join(f"{accuracy(condition, hops):5.0f}" for hops in lengths)
        print(f"  T = {T:2}{by_hops}{accuracy(condition):8.1f}")
    print(
        f"\nFed another question's steps (swap), it gets {accuracy(swapped):.0f}% in place of {accuracy(own):.0f}%. "
        f"Guessing gets {100 / len(SHAPES):.0f}%."
    )


if __name__ == "__main__":
    run_command(main)
