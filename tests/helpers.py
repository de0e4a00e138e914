"""What the tests share. Torch is imported inside the functions, so that tests without it start at once."""

import csv
import io
import json
import os
import re
import shlex
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np

import avdialog
from avdialog.cli.main import run

ROOT = Path(__file__).parents[1]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUICK = ["wandb.mode=disabled", "train.effective_batch=8", "decode.max_length=8"]
DROPOUT = ["mixer.dropout=0.1", "backbone.config.dropout=0.1", "backbone.config.attention_dropout=0.1"]
TRAIN_FILE = Path("data/raw/train_set4DSTC7-AVSD.json")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def read(path):
    return json.loads(Path(path).read_text())


def write(path, content):
    Path(path).write_text(json.dumps(content))
    return Path(path)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_csv(path, rows, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows({key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()} for row in rows)


class RunsCode:
    """Unpickling it makes the folder `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def help_example(command):
    """The arguments of the example that ends a command's help."""
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        run([command, "--help"])
    example = printed.getvalue().replace("\\\n", "").rpartition("\n  avdialog ")[2]
    return shlex.split(example)


def browser_of(playwright):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    return playwright.chromium.launch(executable_path=BROWSER, args=flags)


def spec_of(*overrides, preset="mixer"):
    from avdialog.models.build import ModelSpec

    return ModelSpec(avdialog.load_settings(preset, overrides))


def made_up_record(origin, source, seconds, times=None, text=None):
    """A record of features, as if `extract` had made them."""
    from avdialog.data.extracted import FeaturesRecord

    return FeaturesRecord(origin=origin, source=source, file=None, seconds=seconds, times=times, text=text)


def split_of(spec, split="val"):
    from avdialog.data.dataset import DialogDataset
    from avdialog.data.store import Source

    source = Source(spec.settings, split)
    return DialogDataset(source.store(), spec.layout, source.task)


def scored_on(task, dialogs, answers):
    from avdialog.tasks.score import pair_answers, scorer_of

    scorer = scorer_of(task, dialogs)
    return scorer.measure(pair_answers(task, scorer, dialogs, answers), meteor=False)


def random_example(spec, seed, training=False, answer=True):
    """Any lengths, with absent streams, no caption and fewer candidates than nodes among them."""
    from avdialog.data.vocabulary import TokenDialog

    rng = np.random.default_rng(seed)

    def words(most, least=1):
        return rng.integers(5, 200, rng.integers(least, most + 1)).tolist()

    turns = int(rng.integers(1, 5))
    dialog = TokenDialog([words(6) for _ in range(turns)], [words(6) for _ in range(turns)], words(8, 0), words(2, 0))
    streams = [
        rng.normal(size=(rng.choice([0, 1, 2, 5, 8]), stream.width)).astype(np.float32)
        for stream in spec.settings.streams.values()
    ]
    if not answer:
        dialog = dialog._replace(questions=dialog.questions[:turns], answers=[*dialog.answers[: turns - 1], None])
    return spec.layout.encode(dialog, [turns - 1], streams, rng if training else None)


def summed_losses(model, batch):
    return {name: loss.sum() for name, loss in model(batch).losses.items()}


def metrics_of(tag):
    """The lines of a run's `metrics.jsonl`."""
    lines = Path("models", tag, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def logged(tag):
    """A run's metrics, less those that measure the machine."""
    records = []
    for record in metrics_of(tag):
        records.append({name: value for name, value in record.items() if not name.startswith("speed/")})
    return records


def last(tag):
    """The tensors of a run's last checkpoint."""
    from avdialog.runs.weights import read_tensors

    return read_tensors(Path(f"models/{tag}/last.safetensors"))


def at_step(monkeypatch, number, action):
    """Do something once, just before that step."""
    from avdialog.training.step import Trainer

    step = Trainer.step
    pending = [action]

    def patched(trainer, batches, index):
        if index + 1 == number and pending:
            pending.pop()(trainer)
        return step(trainer, batches, index)

    monkeypatch.setattr(Trainer, "step", patched)


def same_weights(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def pretrained_bart(seed=0):
    """Write the demo's BART with weights as the folder `base`, and give the overrides that start from it."""
    import torch
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    torch.manual_seed(seed)
    shutil.copytree("backbone", "base", dirs_exist_ok=True)
    AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained("backbone")).save_pretrained("base")
    return ["backbone.name=base", "backbone.pretrained=true"]


def chat_backbone(family, template=CHAT_TEMPLATE, **changes):
    """Write a tiny decoder-only backbone in the workspace, and give the overrides that train it."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoConfig, PreTrainedTokenizerFast

    dialogs = read(TRAIN_FILE)["dialogs"]
    text = [turn[key] for dialog in dialogs for turn in dialog["dialog"] for key in turn]
    pieces = ByteLevelBPETokenizer()
    special = ["<|start|>", "<|end|>", "<|user|>", "<|assistant|>"]
    pieces.train_from_iterator(text + [d["caption"] for d in dialogs], special_tokens=special, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, bos_token="<|start|>", eos_token="<|end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(family)
    shape = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 512}
    AutoConfig.for_model(family, **shape | heads | tokens | changes).save_pretrained(family)
    return [f"backbone.name={family}", "input.history=null"]


def t5_backbone(flan=True):
    """Write a tiny T5 on the demo's tokenizer in the workspace, and give the overrides that train it."""
    from transformers import AutoConfig, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("backbone")
    tokenizer.save_pretrained("t5")
    shape = {"d_model": 48, "d_kv": 12, "d_ff": 64, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
    kind = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if flan else {}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    AutoConfig.for_model("t5", dropout_rate=0.0, **shape | kind | tokens).save_pretrained("t5")
    return ["backbone.name=t5"]


def selected_by(values):
    """The overrides that pick the best checkpoint by a score, which after step n is the nth of `values`."""
    return [
        "callbacks.kept=tests.ideas.KeepState",
        f"metrics.scripted={{path = tests.ideas.scripted, values = {values}}}",
        "train.select_by=scripted",
        "dataset.max_val_examples=2",
    ]
