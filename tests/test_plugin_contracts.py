"""What the docs promise to plugins and programs."""

from pathlib import Path

import avdialog
from tests import ideas
from tests.helpers import QUICK, logged, read


def test_a_loss_is_given_the_documented_shapes(cli, workspace):
    cli("train", *QUICK, "train.max_steps=1", "dataset.val=null", "losses.kept=tests.ideas.keep_loss_arguments")
    batch, outputs = ideas.KEPT["batch"], ideas.KEPT["outputs"]
    examples, modalities, nodes, width = 8, 6, 3, 48  # of the demo
    rows, length = batch.ids.shape
    tokens = (batch.labels != -100).sum()
    assert len(batch) == rows == examples and batch.mask.shape == batch.ids.shape
    assert batch.states.shape == batch.starts.shape == batch.counts.shape == (examples, modalities)
    assert [len(stream) for stream in batch.streams] == batch.counts.sum(0)[:4].tolist()
    assert [stream.shape[1] for stream in batch.streams] == [32, 32, 16, 16]
    assert list(outputs.modalities) == ["i3d_rgb", "i3d_flow", "sam", "vggish", "history", "question"]
    assert (outputs.step, outputs.training) == (0, True)
    assert len(outputs.logits) == len(outputs.labels) == tokens
    assert outputs.answer_hidden.shape == (tokens, width)
    assert outputs.hidden.shape == (rows, length, width)
    assert outputs.states["sam"].shape == (examples, width)
    assert outputs.present["sam"].shape == (examples,)
    assert outputs.nodes["sam"].shape == (examples, nodes, width)
    assert outputs.node_masks["sam"].shape == (examples, nodes)
    for kind in ("local_posterior", "local_prior", "global_posterior", "global_prior"):
        assert outputs.graphs["sam"][kind].shape == (examples, nodes, nodes)


class EveryHook(avdialog.Callback):
    def on_start(self, state):
        self.calls = [f"start at {state.step}"]

    def on_step(self, state, metrics):
        self.calls.append(f"step {state.step}")

    def on_validation(self, state, metrics):
        self.calls.append(f"validation at {state.step}")

    def on_end(self, state):
        self.calls.append(f"end at {state.step}")
        (state.run.folder / "calls.txt").write_text(", ".join(self.calls))


class Lengths(avdialog.QuestionTask):
    """Its score is the length of the right answer, and its file of answers is a list of pairs."""

    benchmark = "lengths"
    metrics = ("Length", "Exact")

    @classmethod
    def read_references(cls, path):
        for number, answer in enumerate(path.read_text().split()):
            yield avdialog.Reference(number, "TR0001", "what is it ?", answer, kind="what")

    @classmethod
    def value(cls, reference, answer):
        return len(reference.answer)

    def format_answers(self, dialogs, answers):
        return [[dialog.turns[-1].id, answer.text] for dialog, answer in zip(dialogs, answers, strict=True)]

    @classmethod
    def read_answers(cls, content, path, references):
        return dict(content)


def all_offered(answer, references, question, video, kind):
    assert isinstance(answer, str) and (question, video, kind) == ("what is it ?", "TR0001", "what")
    return float(list(references) == ["red"])


def test_callbacks_tasks_and_metrics_are_called_as_documented(cli, workspace):
    Path("lengths.txt").write_text("red green")
    files = [f"dataset.{split}=lengths.txt" for split in ("train", "val", "test")]
    plugins = [
        f"dataset.reader={__name__}.Lengths",
        f"callbacks.hooks={__name__}.EveryHook",
        f"metrics.red={__name__}.all_offered",
    ]
    two_steps = ["train.effective_batch=1", "train.max_steps=2", "train.select_by=Length"]
    cli("train", "--tag", "a", *QUICK, *files, *plugins, *two_steps, "dataset.allow_overlap=true")
    assert Path("models/a/calls.txt").read_text() == "start at 0, step 1, step 2, validation at 2, end at 2"
    assert logged("a")[-1]["val/Length"] == 4

    cli("evaluate", "--out", "out")
    summary = read("out/scores.json")
    assert [key for key, _ in read("out/answers.json")] == ["0", "1"]
    assert (summary["scores"]["Length"], summary["scores"]["red"]) == (4, 0.5)
    assert summary["signature"].startswith("lengths|")
