"""Answering on the model's own history, with a scripted model whose answers show which history it was given."""

from dataclasses import replace

import pytest
from accelerate import Accelerator

import avdialog
from avdialog import Dialog, Turn
from avdialog.dialog.messages import messages
from avdialog.dialog.question import Answer, Media, by_video, make_question
from avdialog.dialog.time import with_history_timed
from avdialog.errors import UserError
from avdialog.evaluation.answering import agenda_of, answer_agenda, blind_agendas
from avdialog.inference.loaders import QuestionSet

OWN = avdialog.load_settings("pretrained", ["decode.history=own"])
GOLD = "gold"


class Clip(Media):
    inputs = ("picture",)

    def __init__(self, video):
        self.video = video

    def replaced(self, inputs, other):
        return other or Clip("nothing")


class Model:
    """It answers `q(what it said before)`, unless `script` has the replies to that question."""

    def __init__(self, settings=OWN, **script):
        self.settings = settings
        self.script = script
        self.rounds = []
        self.told = []

    def __call__(self, questions, listener):
        self.rounds.append(questions)
        answers = []
        for index, question in enumerate(questions):
            told = [message.texts("text")[0] for message in messages(question, self.settings)]
            self.told.append(told)
            reply = f"{told[-1].splitlines()[0]}({' '.join(told[1::2])})"
            reply = self.script[question.text].pop(0) if self.script.get(question.text) else reply
            if isinstance(reply, BaseException):
                raise reply
            answers.append(Answer(reply) if isinstance(reply, str) else reply)
            listener({index: answers[-1]})
        return answers

    @property
    def asked(self):
        return [question for questions in self.rounds for question in questions]


def dialog_of(video, questions, **fields):
    return Dialog(video, tuple(Turn(question, GOLD, **fields) for question in questions))


def each_turn(*dialogs):
    return [dialog.until(turn) for dialog in dialogs for turn in range(len(dialog.turns))]


def agenda_for(dialogs, settings=OWN, choices="letter"):
    def question(dialog):
        return make_question(dialog, Clip(dialog.video), choices=choices)

    return agenda_of(QuestionSet(list(map(question, dialogs)), dialogs, {}, question=question), settings)


def answered(model, dialogs, at_once=2, partial=None, choices="letter"):
    agenda = agenda_for(dialogs, model.settings, choices)
    return answer_agenda(model, agenda, lambda: at_once, Accelerator(cpu=True), partial)


def texts(answers):
    return [answer.text for answer in answers]


def test_turns_that_are_not_scored_are_answered_too_and_no_reference_is_told():
    model = Model()
    result = answered(model, [dialog_of("v", "abc"), dialog_of("w", "a"), dialog_of("x", "ad")])
    assert texts(result.answers) == ["c(a() b(a()))", "a()", "d(a())"]
    assert texts(result.unscored) == ["a()", "b(a())", "a()"]
    assert [turn.answer for turn in result.questions[0].dialog.turns] == ["a()", "b(a())", None]
    assert GOLD not in repr([question.dialog for question in model.asked])


def test_gold_stays_the_default():
    model = Model(avdialog.load_settings("pretrained"))
    assert texts(answered(model, [dialog_of("v", "abc")]).answers) == ["c(gold gold)"]
    assert len(model.asked) == 1


def test_no_turn_is_answered_twice_where_a_dialog_goes_on_from_the_one_before():
    model = Model()
    first, _, third, fourth = each_turn(dialog_of("v", "abcd"))
    result = answered(model, [first, third, fourth, *each_turn(dialog_of("v", "ab"))])
    assert sorted(question.text for question in model.asked) == list("aabbcd")
    assert texts(result.answers)[1:4] == ["c(a() b(a()))", "d(a() b(a()) c(a() b(a())))", "a()"]


@pytest.mark.parametrize("other", [{"video": "w"}, {"time": 7}, {"options": ("x", "y")}, {"start": 1, "end": 2}])
def test_the_same_words_about_something_else_are_another_dialog(other):
    model = Model()
    longer = Dialog("v", (Turn("a", GOLD, time=5)._replace(**other), Turn("b", GOLD, time=9)))
    answered(model, [dialog_of("v", "a", time=5), longer])
    assert sorted(question.text for question in model.asked) == list("aab")


def test_a_rows_history_is_the_rows_before_it_and_loses_what_was_asked_later_in_the_video():
    rows = []
    for questions, time in (("a", 5), ("ab", 20), ("abc", 10), ("abcd", 30)):
        texts_alone = dialog_of("v", questions).until(len(questions) - 1)
        rows.append(with_history_timed(texts_alone.with_last(texts_alone.last._replace(time=time))))
    assert texts(answered(Model(), rows).answers) == ["a()", "b(a())", "c(a())", "d(a() b(a()) c(a()))"]


def test_an_earlier_turn_has_its_own_time_and_video_and_not_the_last_turns_caption():
    turns = Turn("a", GOLD, time=3, video="first"), Turn("", GOLD), Turn("b", GOLD, time=8, video="second")
    model = Model()
    result = answered(model, [Dialog("second", turns, caption="the act of b")])
    shown = [(each.media.video, each.dialog.last.time, each.dialog.caption) for each in model.asked]
    assert shown == [("first", 3, ""), ("second", 8, "the act of b")]
    assert texts(result.answers) == ["b(a())"]


def test_the_history_holds_the_final_answer():
    model = Model(a=["<think>Red or blue?</think>Red."])
    assert texts(answered(model, [dialog_of("v", "ab")]).answers) == ["b(Red.)"]


@pytest.mark.parametrize(
    ("reply", "in_history"),
    [("The answer is B.", "B"), ("C", "C"), ("<think>A?</think>I cannot tell.", "I cannot tell."), ("", "")],
)
def test_the_history_holds_the_letter_that_was_chosen_even_of_twins_or_else_the_models_words(reply, in_history):
    turns = tuple(Turn(question, "red", options=("red", "blue", "blue")) for question in "ab")
    model = Model(a=[reply])
    answered(model, [Dialog("v", turns)])
    assert model.told[-1][1] == in_history


def test_under_circular_the_history_has_the_reply_to_the_first_order():
    turns = tuple(Turn(question, "red", options=("red", "blue", "green")) for question in "abc")
    _, *scored = each_turn(Dialog("v", turns))
    model = Model(a=["C"], b=["B", "B", "B"], c=["A", "C", "B"])
    result = answered(model, scored, choices="circular")
    assert [question.text for question in model.asked] == list("abbbccc")
    assert [answer.option for answer in result.answers] == [None, 0]
    for told in model.told[-3:]:
        assert told[1::2] == ["C", "B"] and "A. red\nB. blue" in told[2]


@pytest.mark.parametrize(("history", "expected"), [("own", "after a()()"), ("gold", "after gold()")])
def test_a_question_may_name_the_previous_answer_with_no_other_history(history, expected):
    settings = avdialog.load_settings("pretrained", [f"decode.history={history}", "input.history=0"])
    dialog = dialog_of("v", ["a", "after ##ANSWER##"])
    assert texts(answered(Model(settings), [dialog]).answers) == [expected]


def test_a_model_that_reads_no_history_answers_only_what_is_scored():
    model = Model(avdialog.load_settings("pretrained", ["decode.history=own", "input.history=0"]))
    assert texts(answered(model, [dialog_of("v", "abc")]).answers) == ["c()"]
    assert len(model.asked) == 1


def test_batches_stay_full_as_a_finished_dialog_leaves_its_slot_to_the_next():
    lengths = [1, 5, 2, 1, 4, 3, 1, 1]
    model = Model()
    answered(model, [dialog_of(f"v{index}", "abcde"[:length]) for index, length in enumerate(lengths)], at_once=3)
    assert [len(questions) for questions in model.rounds] == [3] * 6
    assert all({question.slot for question in questions} == {0, 1, 2} for questions in model.rounds)
    assert len({(question.dialog.video, question.slot) for question in model.asked}) == len(lengths)


def test_a_videos_questions_come_together_and_in_order_of_time():
    asked = [("v", {"time": 9}), ("w", {}), ("v", {"time": 20, "end": 4}), ("w", {}), ("v", {"time": 6})]
    questions = [make_question(dialog_of(video, "a", **times), Clip(video)) for video, times in asked]
    assert by_video(questions, [0, 3, 1, 2, 4]) == [2, 4, 0, 3, 1]


def test_a_failure_leaves_the_rest_of_its_dialog_unanswered_and_the_next_try_asks_just_that(tmp_path):
    dialogs = each_turn(dialog_of("v", "abc"), dialog_of("w", "de"))
    model = Model(b=[Answer("", failure="timed out")])
    result = answered(model, dialogs, partial=tmp_path)
    assert ["timed out" in answer.failure for answer in result.answers] == [False, True, True, False, False]
    assert "c" not in [question.text for question in model.asked]

    again = Model()
    assert answered(again, dialogs, partial=tmp_path).answers == answered(Model(), dialogs).answers
    assert [question.text for question in again.asked] == ["b", "c"]


def test_a_server_that_is_down_is_not_asked_for_every_dialog():
    model = Model(a=[Answer("", failure="refused the connection")] * 100)
    with pytest.raises(UserError, match="30 requests in a row failed: refused the connection"):
        answered(model, [dialog_of(f"v{index}", "ab") for index in range(100)])


@pytest.mark.parametrize("stops_at", "bcef")
def test_an_interrupted_evaluation_goes_on_to_the_same_answers(tmp_path, stops_at):
    dialogs = [dialog_of("v", "abc"), dialog_of("w", "de"), dialog_of("x", "fg")]
    first = Model(**{stops_at: [KeyboardInterrupt()]})
    with pytest.raises(KeyboardInterrupt):
        answered(first, dialogs, partial=tmp_path)
    second = Model()
    assert answered(second, dialogs, at_once=1, partial=tmp_path).answers == answered(Model(), dialogs).answers
    assert len(first.told) - 1 + len(second.told) == 7


def test_blind_tests_change_every_turn_and_no_history_has_none():
    agenda = agenda_for([replace(dialog_of(video, "ab"), caption="A day.") for video in "vw"])
    seen = {}
    for test, changed in blind_agendas(agenda, OWN):
        model = Model()
        result = answer_agenda(model, changed, lambda: 1, Accelerator(cpu=True))
        seen[test.name] = [(each.media.video, each.dialog.caption) for each in model.asked], result.answers[0].text
    assert seen == {
        "no picture": ([("nothing", "A day.")] * 4, "b(a())"),
        "another video's picture": ([("w", "A day.")] * 2 + [("v", "A day.")] * 2, "b(a())"),
        "no caption": ([("v", "")] * 2 + [("w", "")] * 2, "b(a())"),
        "no history": ([("v", "A day."), ("w", "A day.")], "b()"),
    }
