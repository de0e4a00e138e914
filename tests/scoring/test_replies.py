import pytest

from avdialog.scoring.replies import chosen_option, parse_choice, parse_yes_no

OPTIONS = ("a dog barking", "rain", "wind, or a fan", "3.5")


@pytest.mark.parametrize(
    "reply",
    [
        *("B", "B.", "(b)", "b", "**B**", " B\n", "[B]", "B)", "'B'", "B. rain", "B rain", "(B) Rain.", "b. rain"),
        *("The answer is B", "Answer: B", "**Answer:** (B)", "The answer is: b.", "The correct option is B because…"),
        *("<think>A or C? Answer: A</think><answer>B</answer>", "<think>hm</think>\nB", "so \\boxed{B}", "Option B"),
        *("rain", "Rain.", "The answer is rain.", "I think B", "I would choose option B.", "It is (B), the rain."),
        *("B, because I hear drops", "B is correct", "B. rain\n\nA. a dog barking is not heard.", "B: it is raining"),
        *("A dog is not there. The answer is B.", "The answer is A. No, wait. Final answer: B", "Answer:\nB"),
        *("A is plausible, but B is correct.", "Option A is a distractor. Option B is right.", "B - rain"),
        *("I hear water, not a dog.\n\nB", "I hear water.\n\n**B. rain**", "From the video, **B. rain** is heard."),
        *("### Answer\nB", "Answer - B", "Assistant: B", "Option A is wrong, as no dog is heard. Option B is correct."),
        pytest.param("Answer: B " * 10000, id="a loop"),
        pytest.param("B." + "\n" * 100000 + "x", id="blank lines"),
    ],
)
def test_a_reply_that_names_one_option(reply):
    assert parse_choice(reply, OPTIONS) == 1


@pytest.mark.parametrize(
    ("reply", "option"),
    [
        *[(reply, 0) for reply in ("A", "a", "A.", "A dog barking", "A is right", "Answer: A", "A because it barks")],
        ("I think C", 2),
        ("C. wind, or a fan", 2),
        ("3.5", 3),
    ],
)
def test_letters_that_are_words_and_options_that_look_like_hedges(reply, option):
    assert parse_choice(reply, OPTIONS) == option


@pytest.mark.parametrize(
    "reply",
    [
        *("", "A dog is barking", "A or B", "B or C", "A, B", "(A) and (B)", "A/B", "The answer is A or B", "E", "I"),
        *("I cannot tell", "It is not B", "B is not right", "The answer is not A", "A. rain", "35", "Vitamin C helps"),
        *("A. a dog barking\nB. rain", "<think>The answer is B", "The answer is A. The answer is B.", "I think A or B"),
        *("The answer is a cat", "<answer>A</answer><answer>B</answer>", "B-movie music", "a.m. radio", "D.C. streets"),
        *("A or B is correct", "A and B are both possible", "B or maybe C", "I don't think B is correct"),
    ],
)
def test_a_reply_that_names_none_or_several(reply):
    assert parse_choice(reply, OPTIONS) is None


def test_i_is_a_letter_only_where_it_is_no_word():
    ten = tuple(f"thing {number}" for number in range(10))
    assert [parse_choice(reply, ten) for reply in ("I think C", "I", "I. thing 8", "I see nothing")] == [2, 8, 8, None]


def test_an_option_keeps_its_sign():
    assert [parse_choice(reply, ("5", "-5", ".5")) for reply in ("(B) -5", "C: .5", "B) 5")] == [1, 2, None]


def test_rotations_must_agree():
    assert chosen_option(["B", "A", "D", "C"], OPTIONS) == 1
    assert chosen_option(["B", "B", "B", "B"], OPTIONS) is None
    assert chosen_option(["B", "A", "D", "?"], OPTIONS) is None


@pytest.mark.parametrize(
    ("expected", "replies"),
    [
        (
            True,
            [
                "Yes",
                "yes.",
                "**Yes**, it is.",
                "The answer is yes",
                "<think>no</think>Yes",
                "Yes, and no one else.",
                "Yeah",
                "True",
                "From the sound, yes.",
            ],
        ),
        (False, ["No", "no, never", "No it is not", "Answer: No."]),
        (
            None,
            [
                "",
                "Yesterday",
                "Nothing",
                "Yes or no",
                "yes/no",
                "No one knows",
                "No-one can tell",
                "No information is given",
                "Maybe",
                "Yes. Final answer: no",
            ],
        ),
    ],
)
def test_yes_or_no(expected, replies):
    assert [parse_yes_no(reply) for reply in replies] == [expected] * len(replies)
