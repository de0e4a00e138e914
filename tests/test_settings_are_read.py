"""No setting does nothing: over these commands, the package reads each one."""

import sys
from pathlib import Path

from avdialog.config.load import inner_block
from avdialog.config.settings import Block, Settings
from avdialog.files.atomic import write_text
from tests.helpers import QUICK, chat_backbone
from tests.media import tiny_encoder, tiny_llava, tiny_whisper, write_video
from tests.mock_server import MockServer, status
from tests.video_models import tiny_video_model


def fields(block):
    for name, field in block.model_fields.items():
        inner, _ = inner_block(field.annotation)
        yield from fields(inner) if inner else [(block.__name__, name)]


def test_each_setting_is_read(ideas, cli, monkeypatch, nltk_data):
    was_read = set()

    def noting(block, name):
        caller = sys._getframe(1)
        validating = caller.f_code.co_name in ("_parts_agree", "_lengths_leave_room")
        if caller.f_globals.get("__name__", "").startswith("avdialog.") and not validating:
            was_read.add((type(block).__name__, name))
        return object.__getattribute__(block, name)

    monkeypatch.setattr(Block, "__getattribute__", noting, raising=False)
    short = *QUICK, "train.max_steps=2", "dataset.max_val_examples=2", "decode.samples=2"
    for name in ("features/sam/TR0000.npy", "raw/duration_demo.csv"):
        Path("data", name).unlink()
    short += ("dataset.max_unreadable=0.5",)
    cli("train", "--tag", "a", *short, "wandb.mode=offline", "train.effective_batch=null")
    cli("evaluate", "--dstc", 10, "--no-meteor", "decode.method=consensus")
    cli(
        "train",
        "--tag",
        "c",
        *short,
        "losses.clock=ideas.clock",
        "train.freeze=[projections]",
        "train.init_from=models/a",
    )
    cli("train", "--tag", "b", *short, *chat_backbone("llama"), "backbone.lora.rank=2")

    cli("train", "--tag", "e", *short, "train.objective=grpo", "rewards.a=Exact", "streams.sam.projection=mlp")
    cli(
        "train",
        "--tag",
        "f",
        *short,
        "train.objective=dpo",
        "streams.sam.projection=tests.models.test_connectors.Halve",
    )

    write_text(Path("table/train.csv"), "video,question,answer,qid,type\n1,is it,no,0,DB\n")
    cli("evaluate", "--run", "models/a", "dataset={reader = nextqa, test = table/train.csv, streams = []}")
    cli("evaluate", "--run", "models/a", "--split", "val", "--no-meteor", "decode.method=choose")
    cli("preprocess", "--split", "train", "dataset.reader=table", "dataset.train=table", "streams=null")

    write_video("videos/TE0000.mp4", times=[0])
    for kind, model in (("clips", "vjepa2"), ("objects", "sam")):
        extractor = f"extract.{kind}={{kind = {kind}, model = {tiny_encoder(model)}, size = 32, points = 1}}"
        cli("extract", "videos", "--streams", kind, extractor)
    cli("extract", "videos", "--model", "smolvlm", "--streams", "video", *tiny_video_model("smolvlm"))
    whisper = tiny_whisper("distilled", "hello", 2)
    extractor = f"extract.transcript={{model = {whisper}, speech_detector = {whisper}}}"
    cli("extract", "videos", "--streams", "transcript", extractor)
    cli(
        "chat",
        "--pretrained",
        tiny_llava(),
        "--video",
        "videos/TE0000.mp4",
        "--question",
        "?",
        "extract.transcript=null",
    )

    write_text(Path("choices.csv"), "video,question,a0,a1,answer\nTE0000,is it,yes,no,A\nTE0000,no?,yes,no,B\n")
    write_text(Path("spans.csv"), "question,answer,from,to\nis it,yes,1,2\n")
    spans = "dataset={train = spans.csv, columns = {span_start = from, span_end = to}}"
    cli("preprocess", "--split", "train", spans, "streams=null")
    write_text(Path("timed.csv"), "video,question,answer,from,to\nTR0001,is it,yes,1,2\n")
    cli("train", "--tag", "g", *short, spans, "dataset={train = timed.csv, val = null}", "train.spans=true")
    cli("train", "--tag", "d", *short, "dataset.train=choices.csv", "dataset.val=null", "streams=null")
    with MockServer() as server:
        server.script["no?"] = [status(400)]
        served = "--pretrained", "m", "--url", server.url, "--videos", "videos", "pretrained.skip_unanswered=true"
        cli("evaluate", *served, "dataset.test=choices.csv")

    assert set(fields(Settings)) - was_read == set()
