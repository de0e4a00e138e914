"""The demo's workspace: the usual top level, a synthetic corpus, and a small BART with a tokenizer of its own."""

from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from avdialog.demo import clips, corpus
from avdialog.errors import UserError
from avdialog.files.atomic import write_json, write_text
from avdialog.workspace import write_workspace

PRESET_FILE = "config/demo.conf"

_PRESET = """\
# The shipped `mixer`, made small for the synthetic corpus. Here the other presets extend this one.
mixer {
  extends = mixer
  backbone { name = "backbone", pretrained = false }
  streams { %s }
  input { rows = 8, history = 2, max_length = 256 }
  mixer { every = 1, top_k = 3, learner_heads = 2, dropout = 0 }
  optim { backbone_lr = 3e-3, lr = 3e-3 }
  train { epochs = 2, effective_batch = 32, batch_size = 32, save_every = 50, precision = float32 }
  decode.batch_size = 128
}
"""

_VIDEO_PRESET = """\
# The shipped `mixer_video`, made small for the synthetic clips, and without SAM, which is slow on a CPU.
mixer_video {
  extends = mixer_video
  backbone { name = "backbone", pretrained = false }
  extract { appearance.size = 112, motion.size = 112, objects = null, transcript = null }
  streams.objects = null
  input { rows = 8, history = 2, max_length = 256, caption = none }
  mixer { every = 1, top_k = 3, learner_heads = 2, dropout = 0 }
  optim { backbone_lr = 2e-3, lr = 2e-3 }
  train { epochs = 16, effective_batch = 32, batch_size = 32, precision = float32 }
}

mixer { extends = mixer_video }
"""

_BACKBONE = {
    "model_type": "bart",
    "d_model": 48,
    "max_position_embeddings": 256,
    "init_std": 0.1,
    "dropout": 0.0,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 64,
}


def make_demo_workspace(folder: Path, video: bool = False, **sizes: int) -> None:
    """Write the demo's workspace. One that is there already is kept, with its runs."""
    if (folder / PRESET_FILE).exists():  # it is written last, so the workspace is whole
        if (folder / "data/videos").exists() != video:
            raise UserError(f"{folder} holds the other demo. Give another --out.")
        return
    marker = folder / ".demo"  # written first, so that an interrupted demo may use its folder again
    if folder.exists() and any(folder.iterdir()) and not marker.exists():
        raise UserError(f"{folder} is not empty, and is not a demo's workspace. Give another --out.")
    write_text(marker, "")
    write_workspace(folder, presets=False)
    if video:
        training_text = clips.write_corpus(folder, **sizes)
        preset = _VIDEO_PRESET
    else:
        training_text = corpus.write_corpus(folder, **sizes)
        preset = _PRESET % ", ".join(f"{name}.width = {width}" for name, width in corpus.WIDTHS.items())
    _write_backbone(folder / "backbone", training_text)
    write_text(folder / PRESET_FILE, preset)


def _write_backbone(folder: Path, training_text: list[str]) -> None:
    """Write a small BART's configuration, and a tokenizer trained on the text. It has no pretrained weights."""
    tokenizer = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator(training_text, min_frequency=1, special_tokens=special, show_progress=False)
    write_json(folder / "config.json", _BACKBONE | {"vocab_size": tokenizer.get_vocab_size()})
    tokenizer.save_model(str(folder))
