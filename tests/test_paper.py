"""docs/paper.md, from its first command to its last, with tiny models in place of the pretrained ones."""

import shlex
from functools import partial
from pathlib import Path

import pytest

from avdialog.demo import clips
from tests.helpers import ROOT, blocks, lines_of, read
from tests.media import tiny_encoder
from tests.mock_server import MockServer, completion
from tests.video_models import SIZE, tiny_video_model

TINY_PRESETS = f"""
mixer_clips {{
  extends = mixer_clips
  extract {{ appearance {{ model = dinov2, size = 32 }}, sound.model = whisper }}
  streams {{ appearance.width = 16, sound.width = 16 }}
  backbone.name = backbone
  input.max_length = 256
  train.max_steps = 2
  wandb.mode = disabled
}}
smolvlm {{
  extends = smolvlm
  extract {{ video.size = {SIZE}, sound.model = whisper }}
  streams {{ video.width = 32, sound.width = 16 }}
  backbone.name = smolvlm
  train.max_steps = 2
  decode.max_length = 4
  wandb.mode = disabled
}}
pretrained {{ extends = pretrained, extract.transcript = null, decode.max_length = 4 }}
"""


def commands(page):
    """The arguments of each command."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.strip().startswith("avdialog "):
            yield shlex.split(line, comments=True)[1:]


def expanded(word):
    """As a shell does."""
    return sorted(Path().glob(word)) if "*" in word else [word]


@pytest.mark.slow  # it downloads the judge
def test_the_page_ends_with_a_table_of_its_five_systems(corpus, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # METEOR's Java would take half a minute for each evaluation
    monkeypatch.setattr(clips, "write_clips", partial(clips.write_clips, train=10, test=2))
    Path("backbone").symlink_to(corpus / "backbone")
    tiny_encoder("dinov2")
    tiny_encoder("whisper")
    tiny_video_model("smolvlm")
    Path("config").mkdir()
    Path("config/clips.conf").write_text(blocks("docs/paper.md", "hocon")[0])
    # Under the names of the shipped presets' files, so that `init` leaves them as they are.
    Path("config/video.conf").write_text(TINY_PRESETS)
    Path("config/language_models.conf").write_text("")

    with MockServer() as server:
        server.usual = completion("It is red.")
        stand_ins = {"HuggingFaceTB/SmolVLM2-256M-Video-Instruct": "smolvlm", "http://localhost:8000/v1": server.url}
        stand_ins["models/pretrained-SmolVLM2-256M-Video-Instruct"] = "models/pretrained-smolvlm"
        outputs = []
        for command in commands("docs/paper.md"):
            outputs.append(cli(*(each for word in command for each in expanded(stand_ins.get(word, word)))).out)

    *_, printed, named = outputs
    rows = [line.split("&")[0].strip() for line in named.splitlines() if "&" in line]
    assert rows == ["system", "SmolVLM2", "SmolVLM2 + LoRA", "BART (3 seeds)", "BART + mixer (3 seeds)"]
    assert "\\toprule" in printed and "tuned" in printed
    assert "bart (mixer.kind=none, 3 seeds)" in printed and "bart (mixer.kind=mst, 3 seeds)" in printed
    assert "smolvlm (frames=2)" in printed and "MODEL (served" in printed
    turns = [turn for dialog in read("clips/test.json")["dialogs"] for turn in dialog["dialog"]]
    served = lines_of(next(Path("models/pretrained-MODEL-served").glob("clips*/questions.jsonl")))
    assert [line["Exact"] for line in served] == [turn["answer"] == "It is red." for turn in turns]
    assert Path("differences.html").exists() and Path("models/tuned/clips/report.html").exists()


def test_the_readmes_way_to_a_paper_is_part_of_the_page():
    on_the_page = list(commands("docs/paper.md"))
    in_the_readme = [command for command in commands(ROOT / "README.md") if "clips" in " ".join(command)]
    assert in_the_readme and all(command in on_the_page for command in in_the_readme)
