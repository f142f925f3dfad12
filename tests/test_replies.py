"""Reading a reply, and the intervals."""

import json
import random
from collections import Counter

import pytest
from scipy.stats import binomtest

from evaluation.answerer import Question
from evaluation.matching import same_answer
from evaluation.replies import after_rationale, read_choice, read_yes_no
from evaluation.scores import difference, judge, mean_figure, share
from tests.fixtures import SHARED, needs_samples

PETS = {"A": "red cat", "B": "dog", "C": "dark red cat", "D": "None"}


@pytest.mark.parametrize(
    ("letter", "replies"),
    [
        ("B", ["B", "b", "(B)", "(b)", "B.", "B) dog", " **B**\n", "<s> B", "Answer: B", "The answer is B", "[B]"]),
        ("B", ["The answer is (B).", "The correct option is:\n\n(B) dog", "I choose B.", "B is correct.", "Option B"]),
        ("B", ["dog", "A dog.", "A dog is on the mat.", "A small one, I think. It is a dog.", "B. It is no red cat."]),
        ("B", ["(A) is wrong. The answer is B.", "The answer is B, because it barks.", "(A) red cat? No. Answer: B"]),
        ("B", ["\\boxed{B}", 'The answer is "B".', "Answer: b", "It is B", '{"answer": "B"}', "B<|im_end|>"]),
        ("B", ["Let me look.\nB", "The answer is\u00a0B", "Option A is a tempting one.\n<answer>B</answer>", "\uff22"]),
        (
            "B",
            ["A red cat? \\boxed{\\text{B}}", "<answer>\\boxed{B}</answer>", "Answer: A <answer>dog</answer>", "`B`"],
        ),
        ("B", ["Option A is tempting. <answer>B</answer>", '```json\n{"why": "not (A)", "answer": "b"}\n```']),
        (None, ["<answer>A</answer> <answer>B</answer>", "A <answer>E</answer>", "A\nB", "Answer: a bird"]),
        ("B", [f"It barks, so it is not a red cat.\n\n{last}" for last in ("B. dog<|im_end|>", "(b) Dog.", "b) dog")]),
        ("A", ["It is not a dog.\nA. red cat", "It does not bark.\n**Option A: red cat**"]),
        (None, ["It is not big.\nA. dog", "I am not sure:\nA. red cat\nB. dog", "Hm.\n(A) fits, or not\n(B) dog"]),
        ("A", ["A", "a.", "A: red cat", "The answer is A.", "The answer is A because it purrs.", "It is a red cat."]),
        ("C", ["A dark red cat is there.", "Dark red cat", "Dark red cat, dark red cat"]),
        ("D", ["None", "none."]),
        (None, ["", "E", "(Z)", "A bird sits there.", "The answer is a bird.", "Based on it, I cannot tell.", "AB"]),
        (None, ["A or B", "(A) or (B)", "A, B", "A and B", "A/B", "The answer is A or B.", "A red cat and a dog."]),
        (None, ["Not B.", "It is not a dog.", "It isn't (B).", "(B) is not right.", "There is no dog.", "Is it (B)?"]),
        (None, ["(A) dog", "(A) red cat\n(B) dog", "The answer is A. No, the answer is B.", "Vitamin B helps."]),
    ],
)
def test_a_choice_is_read_or_refused(letter, replies):
    assert {reply: read_choice(reply, PETS) for reply in replies} == dict.fromkeys(replies, letter)


@pytest.mark.parametrize(
    ("options", "reply", "letter"),
    [
        (["A is closer", "B is closer"], "A is closer.", "A"),
        (["Point A", "Point B"], "The point is Point B.", "B"),
        (["Point A", "Point B"], "There is a point.", None),
        (["2", "12", "2.5"], "There are 12.", "B"),
        (["C#", "C++"], "C++", "B"),
        (["C", "C#", "C++"], "It is written in C#.", "B"),
        (["O+", "O-"], "The type is O-.", "B"),
        (["same", "same"], "same", None),
        (["yes", "no"], "No, it is behind.", "B"),
        (["yes", "no"], "Her eyes are shut.", None),
        (["Yes", "No"], "It is not.", None),
        (["Yes", "No"], "No, the door is not open.", "B"),
        (["No", "Yes"], "Yes, though it is not wide open.", "B"),
        (["Yes, it is", "No, it is not"], "No, the door isn't open.", "B"),
        (["Yes", "No"], "There is no way to tell.", None),
        (["Yes", "No"], "Yes, but I would not pick (B) or (A).", None),
        (["No hat", "A cap"], "No, I cannot tell.", None),
        (["Open", "Not open"], "The door is not open.", "B"),
        (["Open", "Not open"], "The door is not really open.", None),
        (["Open", "Not open"], "I cannot tell if it is not open.", None),
        (["Correct", "Incorrect"], "The statement is incorrect.", "B"),
        (["Correct", "Incorrect"], "This is incorrect.", "B"),
        (["Present", "Absent"], "The dog is absent.", "B"),
        (["A cup", "Nothing"], "He holds nothing.", "B"),
        (["Close to it", "Far from it"], "The cup is far from it.", "B"),
        (["is closer", "is farther"], "(B) is farther", "B"),
        (["", ""], "(A) the second image", "A"),
        (["More than five", "Less than five"], "There are less than five.", "B"),
        (["small but red", "red"], "It is small but red.", "A"),
        (["Always", "Only if it rains"], "The answer is (B) Only if it rains", "B"),
        (["The left one", "The right one"], "It is the right one.", "B"),
        (["Some", "None"], "None of these can be seen clearly.", None),
        (["1", "2"], "There are two dogs.", "B"),
        (["0", "1"], "None.", "A"),
        (["0", "None"], "None.", "B"),
    ],
)
def test_an_option_is_known_by_its_text(options, reply, letter):
    assert read_choice(reply, dict(zip("ABC", options, strict=False))) == letter


@pytest.mark.parametrize(
    "reply",
    [
        # A verdict that is denied, or that stands in a condition or a question
        "I don't think the answer is A.",
        "I doubt that the answer is (A).",
        "It barks. If it purred, the answer would be A.",
        "The answer is (A) if it purrs.",
        "Could it be that the answer is A?",
        "The wrong answer is A.",
        # An option that is named only to be set aside
        "I would rule out (A). It shows a dog.",
        "I would rule (A) out.",
        "We can eliminate the red cat.",
        "I disagree with option A.",
        "Anything but (A).",
        "Forget (A).",
        "(A) can be excluded.",
        "(A) does not fit.",
        "(A) red cat is not there.",
        "A. Incorrect.",
        "(A) shows a pet that purrs. (B) shows what we see.",
        "(A) is a distractor.",
        "(A) is a trap.",
        "Option A makes little sense.",
        "I think (A) is a poor choice.",
        "It would be a mistake to choose (A).",
        "The tempting answer is A.",
        "The worst option is (A).",
        # A thing that is said to be absent
        "The red cat is missing from the photo.",
        "The image lacks a red cat.",
        "A red cat is nowhere to be seen.",
        "Unlike a red cat, it barks.",
        "Anything but a red cat.",
        # An answer that is taken back
        "The answer is A. That is wrong.",
        "(A), which is incorrect",
        "It is a red cat. Or not.",
        "A. Wait, it is B.",
        "The answer is A. No, it is B.",
        "(A) is tempting. It is a dog.",
        "The answer is A.\n\nActually, I see a dog.",
        "One might think the answer is A, but it's B.",
        "(A) is tempting, but it is a dog.",
        "So it is a red cat. Sorry, I mean a dog.",
        "\\boxed{\\text{A} or \\text{B}}",
    ],
)
def test_an_option_that_a_reply_does_not_stand_by_is_not_its_choice(reply):
    assert read_choice(reply, PETS) is None


@pytest.mark.parametrize(
    "reply",
    [
        "It does not purr, so the answer is B.",
        "It is not a red cat and so the answer is B.",
        "It might be a red cat, but the answer is B.",
        "The answer is B, but the photo is dark.",
        "(B) dog, not a cat",
        "(B) because it does not purr",
        "I would go with (B).",
        "(B) is a dog.",
        "(B) seems the best fit.",
        "(B) dog asleep on the mat",
        "(B) a terrier",
        "Option A is a trap. The answer is (B).",
        "(A) says red cat, which is wrong. The answer is B.",
        "Option A does not fit. Option B is the correct choice.",
        "The pet on the mat is:\n\n(B) dog\n\nIt is no red cat.",
    ],
)
def test_a_doubt_about_something_else_leaves_the_choice(reply):
    assert read_choice(reply, PETS) == "B"


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("There are five dogs. Each one is brown.", "5"),
        ("There are five dogs, and one of them sleeps.", "5"),
        ("There are seven dogs. Each one is brown.", None),
        ("There are several. The big one is brown.", None),
        ("Seven dogs stand in 2 rows.", None),
        ("There are twenty-one dogs.", None),
        ("There is only one dog.", "1"),
        ("One dog is there.", "1"),
        ("Three sit and four stand, less the 2 cats. So there are five.", "5"),
    ],
)
def test_a_number_that_counts_something_else_is_not_the_choice(reply, count):
    options = {"A": "1", "B": "2", "C": "5"}
    assert options.get(read_choice(reply, options)) == count


@pytest.mark.parametrize("piece", ["<answer>", "\\boxed{", '{"answer": "', "<think>", "The answer is ", "but ", "("])
def test_a_reply_that_repeats_itself_is_unreadable(piece):
    assert read_choice(piece * 1500, PETS) is None and read_yes_no(piece * 1500) is None


@pytest.mark.parametrize(
    ("answer", "right", "wrong", "unreadable"),
    [
        ("A, C", ["A, C", "a,c", "(A), (C)"], ["C", "B, C"], ["A and C", "C, A"]),
        ("A B C", ["a b c"], ["B C"], []),
        ("A minor", ["a minor", "A minor."], ["B major"], ["minor"]),
        ("A man.", ["man", "The man"], ["A woman."], []),
        ("vitamin A pills", ["Vitamin a pills"], ["vitamin pills"], []),
        ("-$5", ["-5", "$-5", "\N{EN DASH}$5.00"], ["$5", "5"], []),
        ("$5", ["5", "5 $"], ["-$5"], ["€5", "5%"]),
        ("B♭", ["b♭"], ["B", "B♮", "B♯"], []),
        ("103", ["103.0"], ["10³", "103.05"], []),
        ("1", ["\\boxed{\\text{one}}"], [], ["\\boxed{\\frac{1}{2}}"]),
        ("dog", ["A dog.", "THE DOG"], ["cat"], ["It is a dog.", "a hot dog", "not a dog", "<answer>" * 500]),
    ],
)
def test_a_free_answer_is_right_wrong_or_unreadable(answer, right, wrong, unreadable):
    def verdict(reply):
        record = judge(Question("", "", "", answer, []), reply)
        return None if record["read"] is None else record["right"]

    expected = dict.fromkeys(right, True) | dict.fromkeys(wrong, False) | dict.fromkeys(unreadable)
    assert {reply: verdict(reply) for reply in expected} == expected


def test_yes_and_no_are_whole_words():
    replies = ["Yes.", "no, it isn't", "not", "eyes", "I know nothing", "Yes and no", "a no-fly zone", ""]
    assert list(map(read_yes_no, replies)) == ["yes", "no", *[None] * 6]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("Yes, there is a salad, with no potatoes.", "yes"),
        ("There is no way to tell.", None),
        ("I cannot say yes.", None),
        ("No one could tell.", None),
        ("No it is not.", "no"),
        ("Yes, it looks so at first. The answer is no.", "no"),
        ("Yes, perhaps. <answer>No</answer>", "no"),
        ("The lines differ, so no.", "no"),
        ("No. If the line were longer, the answer would be yes.", None),
        ("I don't think the answer is yes.", None),
        ("Yes, if the lines were parallel.", None),
        ("It would be wrong to answer: yes", None),
        ("Yes? Hard to tell.", None),
        ("Yes would be a mistake.", None),
        ("It seems so: no. On a closer look, yes would be right.", None),
        ("Many would say yes. They are wrong.", None),
        ("Yes, but actually it is not.", None),
        ("No. That is wrong.", "no"),
        ("The answer is yes.\nWait, no.", None),
        ("Yes, it reads as if it were a letter.", "yes"),
    ],
)
def test_yes_or_no_is_read_as_a_person_would(reply, said):
    assert read_yes_no(reply) == said
    assert read_choice(reply, {"A": "Yes", "B": "No"}) == {"yes": "A", "no": "B", None: None}[said]


def test_an_earlier_no_does_not_win_over_a_yes_that_is_called_correct():
    reply = "At first glance, no. Yes is the correct answer."
    assert read_yes_no(reply) is None and read_choice(reply, {"A": "Yes", "B": "No"}) == "A"


def test_an_interval_stays_within_0_and_100():
    ends = [share([right] * n, list(map(str, range(n))))[2:] for n in range(1, 200) for right in (False, True)]
    assert all(f"{low:.1f}" != "-0.0" and high <= 100 for low, high in ends)


def test_only_what_follows_a_rationale_counts():
    replies = ["<think>dog-on-mat</think> A", "<think>dog-on-mat; dog", "dog"]
    assert list(map(after_rationale, replies)) == [" A", "", "dog"]


@pytest.mark.parametrize(
    ("reply", "answer", "same"),
    [
        ("The Table.", "table", True),
        ("a t-shirt!", "T shirt", True),
        ("man's", "mans", True),
        ("(A)", "a", True),
        ("1,000.", "1000", True),
        ("None.", "0", True),
        ("Two", "2", True),
        ("12 dogs", "twelve dogs", True),
        ("twenty-one", "20", False),
        ("no", "0", False),
        ("the", "A", False),
        ("", "?", False),
        ("3.5", "35", False),
        ("-1", "1", False),
        ("not red", "red", False),
        ("C++", "C", False),
        ("O+", "O-", False),
        ("O-", "O", False),
        (">5", "<5", False),
        ("\N{MINUS SIGN}5", "5", False),
        ("\N{MINUS SIGN}5", "-5", True),
        ("दिन", "दान", False),
        ("vitamin A", "vitamin", False),
        ("1/2", "1:2", False),
    ],
)
def test_answers_match_apart_from_case_articles_and_punctuation(reply, answer, same):
    assert same_answer(reply, answer) == same


@needs_samples
def test_our_reading_of_blinks_raw_replies_rarely_picks_another_option_than_the_published_one():
    # The sample lacks most questions, but in every task except counting all have the same options.
    images, points = [f"the {n} image" for n in ("first", "second", "third", "fourth")], [f"Point {x}" for x in "ABCD"]
    options = dict.fromkeys(("Art_Style", "Jigsaw", "Visual_Similarity"), images[1:3])
    options |= {f"{kind}_Correspondence": points for kind in ("Functional", "Semantic", "Visual")}
    options |= {"Counting": [""] * 4, "Forensic_Detection": images, "IQ_Test": [f"picture {x}" for x in "ABCD"]}
    options |= {"Multi-view_Reasoning": ["left", "right"], "Object_Localization": ["Box A", "Box B"]}
    options |= {"Relative_Depth": ["A is closer", "B is closer"], "Spatial_Relation": ["yes", "no"]}
    options |= {"Relative_Reflectance": ["A is darker", "B is darker", "About the same"]}
    total = Counter()
    for model in sorted((SHARED / "benchmarks/blink/outputs/raw").iterdir()):
        count = Counter()
        for record in (record for path in model.iterdir() for record in json.loads(path.read_bytes())["val"]):
            texts = options[record["idx"][4:].rpartition("_")[0]]
            ours = read_choice(record["full_prediction"], dict(zip("ABCD", texts, strict=False)))
            theirs = None if record["prediction"] == "(Z)" else record["prediction"][1]
            count["agree" if ours == theirs else "differ" if ours and theirs else "we alone" if ours else "unread"] += 1
        print(model.name, dict(count))
        total += count
    assert total.total() == 4 * 1901 and total["differ"] + total["we alone"] < 0.01 * total.total()
    assert total["agree"] > 0.957 * total.total()


@pytest.mark.parametrize(("right", "n"), [(144, 191), (0, 10), (10, 10), (1, 2), (1, 1)])
def test_independent_questions_get_wilsons_interval(right, n):
    expected = binomtest(right, n).proportion_ci(method="wilson")
    figure = share([i < right for i in range(n)], list(map(str, range(n))))
    assert figure == pytest.approx((100 * right / n, n, 100 * expected.low, 100 * expected.high), abs=1e-4)


def test_asking_each_question_four_times_does_not_narrow_the_interval():
    right, units = [i < 30 for i in range(100)], list(map(str, range(100)))
    assert share(right * 4, units * 4)[2:] == pytest.approx(share(right, units)[2:])


def test_the_paired_interval_by_hand():
    # Agresti and Min: 9 gained, 3 lost, 50 in all. (9.5 - 3.5) / 52 ± 1.96 sqrt(13 - 36 / 52) / 52.
    a, b = [False] * 9 + [True] * 41, [True] * 9 + [False] * 3 + [True] * 38
    assert difference(a, b, list(map(str, range(50)))) == pytest.approx((12, 50, -1.685, 24.762), abs=2e-3)


def test_the_intervals_cover_the_truth_about_95_times_in_100():
    rng, covered = random.Random(0), Counter()
    for _ in range(600):
        units = [str(i // 4) for i in range(240)]
        chance = {unit: rng.choice([0.2, 0.9]) for unit in units}
        a, b = ([rng.random() < chance[unit] + gain for unit in units] for gain in (0, 0.1))
        both = mean_figure([share(a[:120], units[:120]), share(b[120:], units[120:])])
        for name, figure, truth in (
            ("share", share(a, units), 55),
            ("gain", difference(a, b, units), 10),
            ("mean", both, 60),
        ):
            covered[name] += figure.low <= truth <= figure.high
    assert all(0.92 < count / 600 < 0.98 for count in covered.values()), covered
