"""SIMMC, MUSIC-AVQA and multiple choice; one's own task and metric; the paper's table."""

import csv
import json
import shutil
from pathlib import Path

import nltk
import pytest

from avdialog import UserError, load_settings, score
from avdialog.scoring.overlap import sentence_bleu
from avdialog.tasks import get_task
from avdialog.tasks.task import asked_turns
from tests.benchmark_files import WRITERS, dataset, music_avqa, nextqa_choice, simmc
from tests.helpers import QUICK, ROOT, logged, read, spec_of, split_of, write

SHORT = [*QUICK, "train.max_steps=2", "train.samples=1"]


@pytest.mark.usefixtures("nltk_data")
def test_the_official_values_of_simmc_and_multiple_choice(testdata, cli):
    def scores(name, references):
        output = cli(
            "score", testdata / f"checks/benchmarks/{name}.json", "--references", testdata / references, "--json"
        )
        return json.loads(output.out), read(testdata / f"checks/benchmarks/{name}.expected.json")

    ours, official = scores("nextqa_choice_hga_val", "data/nextqa_choice/val.csv")
    assert ours["by_type"] | {"Accuracy": ours["scores"]["Accuracy"]} == pytest.approx(official, abs=1e-9)
    ours, official = scores("simmc_made_up_dev", "data/simmc/simmc2_dials_dstc10_dev.json")
    assert (
        ours["scores"]["BLEU"] == pytest.approx(official["BLEU"], abs=1e-9)
        and "partial:1679-of-3494" in ours["signature"]
    )
    assert ours["standard_error"]["BLEU"] == pytest.approx(official["standard_error"], abs=1e-9)


def test_published_rows_stand_only_beside_their_protocol(testdata, cli):
    def published(answers, references):
        arguments = answers, "--references", testdata / "data" / references, "--no-meteor", "--published", "--json"
        comparison = json.loads(cli("compare", *arguments).out)
        return " ".join(comparison["published"]), next(iter(comparison["systems"].values()))

    kept = ROOT / "docs/results/dstc7.json.gz"
    names, ours = published(kept, "avsd/lbl_test_set4DSTC7-AVSD.json")
    assert "PAVE" in names and "MST" not in names and "refs:1:" in ours["signatures"][0]
    assert ours["scores"]["CIDEr"] == pytest.approx(1.546, abs=5e-4)
    names, ours = published(kept, "avsd/test_set4DSTC7-AVSD_multiref.json")
    assert "PAVE" not in names and "MST" in names and "refs:6:" in ours["signatures"][0]
    assert "HGA" in published(testdata / "checks/benchmarks/nextqa_choice_hga_val.json", "nextqa_choice/val.csv")[0]


def test_one_reference_is_scored_on_request_into_a_folder_of_its_own(trained, cli):
    assert "lbl_test_set4DSTC7-AVSD.json" in cli.refuses("evaluate", "dataset.one_reference=true")
    cli("evaluate", "--no-meteor")
    shutil.copy(trained / "dstc7/answers.json", "data/raw/lbl_test_set4DSTC7-AVSD.json")
    cli("evaluate", "--no-meteor", "dataset.one_reference=true")
    six = "dataset.references=data/raw/test_set4DSTC7-AVSD_multiref.json"  # as a run's own settings may name them
    assert "refs:1:" in cli("evaluate", "--no-meteor", "dataset.one_reference=true", six, "--out", "out").out
    assert "refs:6:" in read(trained / "dstc7/scores.json")["signature"]
    assert "refs:1:" in read(trained / "dstc7-1ref/scores.json")["signature"]


@pytest.mark.usefixtures("nltk_data")
def test_a_replys_bleu_is_nltks_on_lower_cased_sentences():
    words = ["it", "is", "red", ".", "it", "costs", "$", "9.99", "."], ["it", "is", "n't", "red", "."]
    method = nltk.translate.bleu_score.SmoothingFunction().method7
    expected = nltk.translate.bleu_score.sentence_bleu(words[:1], words[1], smoothing_function=method)
    assert sentence_bleu("It isn't red.", "It is red. It costs $9.99.") == expected > 0 == sentence_bleu("", "Yes.")


def music(number, answer, question="Is the <Object> louder than the <Object>？", values=("a_b", "c"), kind="Audio"):
    entry = {"video_id": f"0000000{number}", "question_id": number, "question_content": question, "anser": answer}
    return entry | {"type": json.dumps([kind, "Comparative"]), "templ_values": json.dumps(values)}


def test_music_avqas_questions_answers_types_and_floor(workspace, cli):
    rows = [music(1, "yes"), music(2, "no"), music(3, "no"), music(4, "acoustic_guitar", "What?", (), "Visual")]
    answers = write("answers.json", {"1": "Yes.", "2": "yes", "3": "no", "4": "Acoustic guitar ."})
    scored = score(answers, write("val.json", rows))
    assert scored.items[0].question == "Is the a b louder than the c?" and scored.scores["Accuracy"] == 0.75
    assert scored.extras["by_type"] == {
        "Audio": 2 / 3,
        "Audio/Comparative": 2 / 3,
        "Visual": 1,
        "Visual/Comparative": 1,
    }
    assert (scored.summary()["floor"]["score"], scored.majority_from) == (0.75, "references")
    output = cli("score", answers, "--references", "val.json", "--floor-from", write("train.json", rows[:1])).out
    assert "Accuracy of the majority baseline 25.0" in " ".join(output.split())
    assert "1 questions have no answer" in cli.refuses(
        "score", write("a.json", dict.fromkeys("123", "")), "--references", "val.json"
    )


@pytest.mark.usefixtures("nltk_data")
def test_multiple_choice_takes_the_truth_from_the_references_and_still_scores_free_text(workspace):
    Path("val.csv").write_text(
        "video,question,answer,qid,type,a0,a1,a2,a3,a4\n7,who,1,0,TP,x,x,y,z,w\n7.0,why,2.0,1,CW,x,v,red,z,w\n"
    )
    scored = score(write("a.json", {"7_0": {"prediction": 0, "answer": 0}, "7_1": {"prediction": 2.0}}), "val.csv")
    assert scored.extras["by_type"] == {"C": 1, "CW": 1, "T": 0, "TN": 0}  # the equal option is not the right one
    Path("val.csv").write_text(Path("val.csv").read_text().replace(".0", ""))
    assert score(write("b.json", {"7": {"0": "x", "1": "red"}}), "val.csv").scores["WUPS"] == 1


def changed(path, change):
    content = read(path)
    change(content)
    return write("changed.json", content)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (music_avqa, lambda c: c[2].pop("anser"), 'question 3 has no "anser"'),
        (
            music_avqa,
            lambda c: c[2].update(templ_values='["a", "b", "c"]'),
            "question 3 has . blanks .* 3 templ_values",
        ),
        (music_avqa, lambda c: c[2].update(type="Audio"), "question 3: type must be a list"),
        (music_avqa, lambda c: c.append(7), "question 16 must be an object"),
        (simmc, lambda c: c["dialogue_data"][1].pop("scene_ids"), "dialog 2 has no scene_ids"),
        (simmc, lambda c: c["dialogue_data"][1]["dialogue"][2].pop("transcript"), "dialog 2, turn 3 has no transcript"),
        (simmc, lambda c: c["dialogue_data"][1]["dialogue"][1].pop("system_transcript"), "dialog 2, turn 3 follows"),
        (simmc, lambda c: c["dialogue_data"][1]["dialogue"].pop(1), "dialog 2, turn 2 has the turn_idx 2"),
        (simmc, lambda c: c["dialogue_data"][1].update(dialogue_idx="x"), "dialog 2: dialogue_idx must be a whole"),
    ],
)
def test_a_malformed_file_is_refused_with_its_row(workspace, make, change, message):
    with pytest.raises(UserError, match=message):
        score(write("a.json", {}), changed(make("val"), change))


def test_malformed_choices_and_answers_are_refused(workspace, cli):
    def refusal(answers, references):
        return cli.refuses("score", write("a.json", answers), "--references", references)

    assert "question a_1: expected" in refusal({"a_1": {"prediction": 5}}, nextqa_choice("val"))
    Path("bad.csv").write_text("video,question,answer,qid,type,a0,a1,a2,a3,a4\n7,who,5,0,TP,x,x,y,z,w\n")
    assert "question 1: the answer must be an option's number" in refusal({}, "bad.csv")
    turn = {"turn_id": 0, "response": "a"}
    assert "prediction 2 repeats" in refusal([{"dialog_id": 100, "predictions": [turn, turn]}], simmc("val"))
    assert "1 answers are for unknown questions (9/0)" in refusal(
        [{"dialog_id": 9, "predictions": [turn]}], simmc("val")
    )


def test_a_simmc_model_reads_only_what_the_rules_allow(workspace):
    def prompt(change, *overrides):
        path = changed(
            simmc("val"), lambda content: change(content["dialogue_data"][0], content["dialogue_data"][0]["dialogue"])
        )
        spec = spec_of("dataset.reader=simmc", f"dataset.test={path}", "input.history=null", *overrides)
        example = split_of(spec, "test").example(2)
        return example.ids, example.labels, [rows.tobytes() for rows in example.streams]

    def forbidden(dialog, turns):
        dialog["mentioned_object_ids"], dialog["scene_ids"]["3"] = [5], "TR0001"
        for turn in turns:
            turn.update(transcript_annotated={"act": "OTHER"}, disambiguation_label=0)
        for turn in (*turns[:2], turns[3]):
            turn["system_transcript_annotated"] = {"act": "OTHER"}
        turns[2]["system_transcript"] = turns[3]["system_transcript"] = turns[3]["transcript"] = "other"

    def act(_, turns):
        turns[2]["system_transcript_annotated"]["act_attributes"]["objects"] = [9]

    usual = prompt(lambda *_: None)
    assert prompt(forbidden) == usual != prompt(act)
    assert prompt(lambda _, turns: turns[1].update(system_transcript="other")) != usual
    assert prompt(lambda dialog, _: dialog["scene_ids"].update({"2": "TR0001"})) != usual
    assert prompt(act, "input.caption=none") == prompt(forbidden, "input.caption=none")


def test_teststd_asks_only_the_last_turn_and_a_held_out_scene_is_in_no_history(workspace):
    path = changed(simmc("val"), lambda c: [d["dialogue"][-1].pop("system_transcript") for d in c["dialogue_data"]])
    task = get_task(load_settings("mixer", ["dataset.reader=simmc", f"dataset.test={path}"]).dataset, "test")
    assert [dialog.turns[-1].id for dialog in task.dialogs()] == ["100/3", "101/3", "102/3"]
    settings, seen = load_settings("mixer", [*dataset("simmc"), "dataset.holdout=3"]).dataset, {}
    for split in ("train", "val"):
        dialogs = (task := get_task(settings, split)).dialogs()
        seen[split] = [dialogs[index].turns for index, _ in asked_turns(dialogs, task)]
    assert len(seen["val"]) == 12 and not {turns[-1] for turns in seen["val"]} & {t for ts in seen["train"] for t in ts}


@pytest.mark.parametrize("reader", ["nextqa_choice", "music_avqa", pytest.param("simmc", marks=pytest.mark.slow)])
def test_each_task_trains_evaluates_and_scores_its_own_file(workspace, cli, reader):
    metric, choose = "BLEU" if reader == "simmc" else "Accuracy", ["decode.method=choose"] * (reader == "music_avqa")
    settings = *SHORT, *dataset(reader), *choose, f"train.select_by={metric}"
    copy = shutil.copy(WRITERS[reader]("train"), f"copy-of-{WRITERS[reader]('train')}")
    overlapping = "check", "--no-measure", *settings, f"dataset.test={copy}"
    assert "also in the training data" in (cli.refuses(*overlapping) if "choice" in reader else cli(*overlapping).out)
    cli("train", "--tag", "a", *settings, "dataset.allow_overlap=true")  # val is the test too
    Path(WRITERS[reader]("train")).rename("moved")  # the run knows its floor and its closed set
    assert "of the majority baseline  " in cli("evaluate", "--blind").out
    summary = read("models/a/test/scores.json")
    assert summary["scores"][metric] == logged("a")[-1][f"val/{metric}"] and "no vggish" in summary["blind"]["tests"]
    again = score("models/a/test/answers.json", WRITERS[reader]("val"))
    assert again.scores == summary["scores"] and again.extras["by_type"] == summary["by_type"]
    assert ("|with-act|" in summary["signature"]) == (reader == "simmc")
    assert "of the majority baseline<" in Path("models/a/test/report.html").read_text()
    if choose:
        assert {item.answer for item in again.items} <= {row["anser"] for row in read("moved")}
        cli("export", "--run", "models/a", "--out", "shared")
        cli("evaluate", "--run", "shared")
        assert read("shared/test/answers.json") == read("models/a/test/answers.json")
    cli("evaluate", "--split", "val", "dataset.max_val_examples=5")
    (folder,) = Path("models/a").glob("val-*")
    assert "partial:5-of-" in cli("compare", folder).out


@pytest.mark.usefixtures("nltk_data")
def test_a_mixture_with_avsd_is_tested_on_each_and_makes_the_papers_table(trained, cli):
    mixture = *dataset("music_avqa", "mixture.music"), *dataset("simmc", "mixture.shop")
    for seed in (1, 2):
        cli("train", "--tag", f"mix-{seed}", *SHORT, *mixture, f"seed={seed}", "dataset.max_val_examples=2")
        cli("evaluate", "--run", f"models/mix-{seed}", "--no-meteor")
        music = "dataset={reader = music_avqa, test = music_val.json}", "decode.method=choose"
        cli("evaluate", "--run", f"models/mix-{seed}", "--out", f"models/mix-{seed}/test", *music)
    assert {"val/music/gen_loss", "val/shop/gen_loss"} <= logged("mix-1")[-1].keys()
    assert set(read("models/mix-1/test/answers.json").values()) <= {row["anser"] for row in read("music_train.json")}
    cli("evaluate", "--run", trained, "--no-meteor")
    cli("evaluate", "--run", trained, "--out", "out", *dataset("music_avqa"), "decode.method=choose")
    assert set(read("out/answers.json").values()) <= {row["anser"] for row in read("music_train.json")}
    cli("train", "--tag", "shop", *SHORT, *dataset("simmc"), "input.caption=none", "dataset.allow_overlap=true")
    assert "|without-act|" in cli("evaluate", "--run", "models/shop").out

    arguments = "table", "models/mix-1", "models/mix-2", "--system", "one each", trained, "models/shop", "--format"
    lines = [line for line in cli(*arguments, "markdown").out.splitlines() if line.startswith("|")]
    header, _, mix, each, floor = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert header == ["system", "dstc7 CIDEr", "music-avqa-test Accuracy", "simmc2-test BLEU"]
    accuracy = 50 * sum(read(f"models/mix-{seed}/test/scores.json")["scores"]["Accuracy"] for seed in (1, 2))
    assert mix[0] == "mix (2 seeds)" and mix[3] == each[2] == floor[1] == "–"
    assert mix[2].startswith(f"{accuracy:.1f} [")  # not bold, as no other system has a score in that column
    assert float(floor[2]) == round(100 * read("models/mix-1/test/scores.json")["floor"]["score"], 1)
    records = list(csv.DictReader(cli(*arguments, "csv").out.splitlines()))
    assert float(records[0]["music-avqa-test Accuracy"]) == pytest.approx(accuracy, abs=1e-3)


def test_a_task_and_a_metric_of_ones_own(ideas, cli):
    lines = [f"TR000{n}|what is it ?|{'it is red' if n % 3 else 'no'}|it is red|no" for n in range(9)]
    Path("quiz.txt").write_text("\n".join(lines))
    files = "dataset.reader=ideas.Quiz", *(f"dataset.{split}=quiz.txt" for split in ("train", "val", "test"))
    for tag in "ab":
        own = (
            "metrics.brief=ideas.brevity",
            "metrics.brief.target=9",
            "train.select_by=brief",
            f"top_k={1 + (tag == 'b')}",
        )
        cli("train", "--tag", tag, *SHORT, *files, *own, "dataset.allow_overlap=true")
        cli("evaluate", "--run", f"models/{tag}")
    summary, answers = read("models/a/test/scores.json"), read("models/a/test/answers.json")
    expected = sum(len(answer.split()) - 9 for answer in answers.values()) / 9
    assert summary["scores"]["brief"] == pytest.approx(expected) == logged("a")[-1]["val/brief"]
    assert "brief" in summary["intervals"] and "brief" in Path("models/a/test/report.html").read_text()
    assert summary["signature"].startswith("quiz|") and summary["floor"]["score"] == 2 / 3

    by_file = "score", "models/a/test/answers.json", "--references", "quiz.txt", "--task", "ideas.Quiz", "--json"
    scores = json.loads(cli(*by_file, "--own-metric", "brief={path = ideas.brevity, target = 9}").out)["scores"]
    assert scores == summary["scores"]
    assert "must give a number" in cli.refuses(*by_file, "--own-metric", "m=ideas.not_a_number")
    assert "cannot be named CIDEr" in cli.refuses(*by_file, "--own-metric", "CIDEr=ideas.brevity")
    assert "must give a number" in cli.refuses("evaluate", "--run", "models/a", "metrics.m=ideas.not_a_number")
    systems = json.loads(cli("compare", "models/a", "models/b", "--json").out)["systems"]
    assert systems["a"]["scores"] == scores and "brief" in systems["b"]["difference"]
    assert "quiz-test brief" in cli("table", "--metric", "brief").out
