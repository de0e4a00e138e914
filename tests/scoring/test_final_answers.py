import json
import random
import time
from types import SimpleNamespace

import pytest

import avdialog
from avdialog.data.store import StreamMedia
from avdialog.dialog.messages import answer_from
from avdialog.dialog.question import Answer, Question, make_question
from avdialog.dialog.turns import Dialog, Turn
from avdialog.inference.conversation import Conversation
from avdialog.inference.loaders import Opened
from avdialog.scoring.replies import final_answer, parse_choice, parse_yes_no

OPTIONS = ("a kettle whistles", "wind", "He does not speak.", "A dog and a cat")

# {said} is what the model means, and {other} is what it does not.
WRAPPINGS = [
    "{said}",
    "<think>{other}</think>\n\n{said}",
    "Hm.\nQuestion: which?\n{other}\n</think>\n{said}",
    "<THINKING>{other}</THINKING>{said}",
    "<reasoning>{other}</reasoning><answer>{said}</answer>",
    "[THINK]{other}[/THINK]{said}",
    "◁think▷{other}◁/think▷{said}",
    "<|begin_of_thought|>{other}<|end_of_thought|><|begin_of_solution|>{said}<|end_of_solution|>",
    "<|channel|>analysis<|message|>{other}<|end|><|start|>assistant<|channel|>final<|message|>{said}<|return|>",
    "<|channel>thought\n{other}<channel|>{said}",
    "<think>{other}</think><answer>I say <|begin_of_box|>{said}<|end_of_box|></answer>",
    "Assistant: {said}",
]
RUN_ONS = [
    "",
    "\n\nQuestion: What is next?\nAnswer: {other}",
    "\nHuman: And then?\nAssistant: <think>hm</think>{other}",
    "<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>{other}",
    "\nuser\nAnd then?\nassistant\n{other}",
    "\nWhat is next?\nAnswer: {other}",
]
# {L} and {text} are the chosen option's, and {X} and {wrong} are another's.
CLEAR = [
    *("{L}", "({l})", "**{L}.** {text}", "{L}.{text}", "{L}: {text}", "{text}", "Answer: \\( {L} \\)", "答案：{L}。"),
    *("$\\boxed{{\\text{{{L}}}}}$", "Answer: $\\mathbf{{{L}}}$", "（{L}）", "The answer is {L}.{text}", "{L}, not {X}"),
    *('{{"answer": "{L}"}}', "The amplitude ({X}) rises.\n\nAnswer: {L}", "{X} is ruled out. {L}.", "I choose {L}."),
    *("It is \\boxed{{24}} hertz.\nAnswer: {L}", "### Final Answer\n{L}", "It is {L} rather than {X}."),
    *("The answer is {X}. Wait, the answer is {L}.", "{X}. {wrong} - incorrect\n{L}. {text} - correct"),
    *("If it were dark, the answer would be {X}. The answer is {L}.", "{L}. {text}\n\nOption {X} would be louder."),
    *("The sound is {L}. {text}. The room does not change.", "Maybe the answer is {X}. It is loud.\nAnswer: {L}"),
    *("Answer: {L}\n{X}. {wrong} is not heard.", "Option {X} is wrong, so the best option is ({L}) {text}"),
    *("{X}. {wrong}\n{L}. {text}\nThe answer is {L}", "The correct answer is:\n\n**{L}. {text}**", "Answer: {text}"),
    *("It is loud.\nSo which option fits?\nAnswer: {L}", "Let me see.\n\n**Question:** What?\n\n**Answer:** {L}"),
    *("Although it may be dark, the answer is {L}.", "This corresponds to option {L}.", "正确选项是{L}。"),
    "The answer is {L}.\n\nWait, let me double-check. Yes.",
]
UNCLEAR = [
    *("{X}... no, {L}.", "The answer is {X}. Wait, no: {L}.", "{X} or {L}", "Answer: ${X}$ or ${L}$", "Not {X}."),
    *("{X} is {wrong}, but I hear {text}, which is {L}.", "{X}. {text}", "Is it {X}? No.", "I doubt it is {X}."),
    *("{X}. {wrong}\n{L}. {text}", "{X}. {wrong}. That is wrong.", "We can rule out ({X}).", "Anything except {X}"),
    *("One might think the answer is {X}, but it is {L}.", "\\boxed{{{X}}} or \\boxed{{{L}}}", "{X} (or maybe {L})"),
    *("Option {X}, {wrong}, is not heard.", "The answer is {X}. Actually, it is {text}", "A (very) loud noise"),
    *("{X}. No, {L}.", "Answer: {X}\nNo, it is {L}.", "I don't think the answer is {X}.", "<think>Answer: {X}"),
    *(
        "The answer is {X}. But that is wrong.",
        "({X}) {wrong} would be loud, but I hear {text}",
        "The answer is not {X}",
    ),
    *("The answer is {X}, no, {L}.", "The answer is {X}. Hmm, looking again I choose {L}."),
    *("Answer: {X}\n\nHmm. I'll change my answer to {L}.", "My first guess was that the answer is {X}. It is {text}"),
    *("The obvious answer is {X}, yet I hear {text}", "The answer is {X}... but I hear {text}", "{X}: The {text}"),
    *("答案是{X}。等等，我听错了，应该是{L}。", "抱歉，我无法判断是否选{X}。", "如果选{X}，应该有声音。"),
]


def wrapped(rng, said, other):
    return (rng.choice(WRAPPINGS) + rng.choice(RUN_ONS)).format(said=said, other=other)


@pytest.mark.parametrize("form", CLEAR + UNCLEAR)
def test_no_wrong_letter_is_ever_chosen(form):
    rng = random.Random(form)
    for _ in range(40):
        options = rng.sample(OPTIONS, 4)
        meant, other = rng.sample(range(4), 2)
        letters = {"L": "ABCD"[meant], "l": "abcd"[meant], "X": "ABCD"[other]}
        said = form.format(**letters, text=options[meant], wrong=options[other])
        reply = wrapped(rng, said, f"The answer is {letters['X']}.")
        if form.startswith("<think>"):
            reply = said
        assert parse_choice(reply, options) in ([meant] if form in CLEAR else [meant, None]), (reply, options)


def test_yes_no_and_open_answers_in_every_wrapping():
    rng = random.Random(0)
    clear = ["{said}", "**{said}**, it is so.", "Answer: \\( \\text{{{said}}} \\)", "{other}? Hm.\nAnswer: {said}"]
    unclear = ["{other}, wait, {said} it is.", "I don't think the answer is {other}.", "{other}, or maybe {said}"]
    unclear += ["If it rang, the answer would be {other}.", "If it rang, {other}.", "{other}? I cannot tell."]
    unclear += ["{other}. Wait, I misheard.", 'The man says, "{other}."', "No sound was given, so I cannot tell."]
    for _ in range(500):
        said, other = rng.sample(["Yes", "No"], 2)
        form = rng.choice(clear + unclear)
        reply = wrapped(rng, form.format(said=said, other=other), other)
        assert parse_yes_no(reply) in ([said == "Yes"] if form in clear else [said == "Yes", None]), reply
        reply = wrapped(rng, "a red ball", "a blue cube")
        assert final_answer(reply) == "a red ball", reply


@pytest.mark.parametrize(
    "text",
    [
        "he asks a question : why ?",
        "It costs $5.\nHe pays.",
        "i think <unk> is there",
        "He writes a <details> element.",
        "He types <output> there.",
        "Sales rise.\nQ1: 20 units",
    ],
)
def test_an_ordinary_answer_is_unchanged(text):
    assert final_answer(text) == text


@pytest.mark.parametrize(
    ("reply", "option"),
    [
        ("Let me see. The answer is B. Yet the soun", None),
        ("B. wind, as the leav", 1),
        ("A. a kettle whistles: this would need a stove, and", None),
        ("Hm.</think>Let me go through them.\nA. a kettle whistles", None),
        ("Hm.</think>It howls. The answer is B, as the", 1),
        ("It howls. The answer is B.\nHuman: And wh", 1),
    ],
)
def test_a_reply_that_was_cut_off_chooses_only_what_it_had_decided(reply, option):
    question = Question(Dialog("v", (Turn("What?", options=OPTIONS),)), None, "letter")
    answer = answer_from(question, [Answer(reply, truncated=True)])
    assert answer.option == option and answer.reply.startswith(reply)
    assert parse_choice(answer.reply, OPTIONS) == option  # as when its file is scored


@pytest.mark.parametrize("piece", ["<think>", "<answer>", "\\boxed{", "A, ", "\n", " ", "?\n", "Answer: B\n", "(", "."])
def test_a_loop_is_read_quickly(piece):
    start = time.process_time()
    reply = f"so {piece * 30_000} x"
    parse_choice(reply, OPTIONS)
    parse_yes_no(reply)
    assert time.process_time() - start < 2


def test_a_file_is_scored_by_its_final_answers_and_keeps_its_replies(tmp_path):
    replies = ["<think>" + "hm " * 5000 + "</think>a red ball", "a red ball\ud83d", "<think>a red ball", "ball " * 9000]
    rows = [{"video": f"v{n}", "question": "What?", "answer": "a red ball"} for n in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "replies.json").write_text(json.dumps(dict(enumerate(replies))))
    scored = avdialog.score(tmp_path / "replies.json", tmp_path / "rows.json", meteor=False)
    assert scored.values("Exact") == [1, 1, 0, 0] and scored.values("ROUGE_L")[2] == 0
    assert scored.per_question()[0]["replies"] == (replies[0],)


def test_a_conversation_remembers_the_final_answer():
    reply = "<think>Round.</think>A ball.\nUser: Thanks"
    model = SimpleNamespace(answer=lambda questions: [Answer(reply)], limits=lambda media: [])
    conversation = Conversation(
        model, Dialog("v", ()), Opened(lambda dialog: make_question(dialog, StreamMedia({})), [])
    )
    answer = conversation.ask("What is it?")
    assert (answer.text, answer.reply, conversation.history[0].answer) == ("A ball.", reply, "A ball.")
