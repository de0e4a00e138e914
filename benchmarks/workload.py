"""The work that the benchmarks measure: real dialogs if there are any, and made-up streams of real sizes."""

import json
import os
import platform
import resource
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from avdialog.config.settings import AVSD_STREAMS

VALIDATION_FILE = "valid_set4DSTC7-AVSD.json"
REAL_LENGTHS = {"i3d_rgb": (120, 300), "i3d_flow": (120, 300), "sam": (36, 37), "vggish": (40, 80)}
SHAPES = {
    "tiny": (32, 2, 2),
    "deep": (32, 12, 2),
    "base": (768, 6, 12),
    "large": (1024, 12, 16),
}  # width, layers, heads


def real_file(name: str) -> Path | None:
    folders = [Path(os.environ.get("AVDIALOG_TESTDATA", "."), "data/avsd"), Path("data/raw")]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def dialogs(count: int, made_up: bool = False) -> tuple[list[dict[str, Any]], str]:
    """So many dialogs, each about a video of its own, and where they came from."""
    path = None if made_up else real_file(VALIDATION_FILE)
    found = json.loads(path.read_text())["dialogs"] if path else _made_up_dialogs(min(count, 500))
    renamed = [found[n % len(found)] | {"image_id": f"V{n}"} for n in range(count)]
    return renamed, "real validation dialogs" if path else "made-up dialogs"


def _made_up_dialogs(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    words = "the a man woman he she is in room video walks sits holds looks at and then no yes it does not".split()  # noqa: SIM905

    def text(mean: int) -> str:
        return " ".join(rng.choice(words, 2 + rng.geometric(1 / (mean - 2))))

    return [
        {
            "caption": text(25),
            "summary": text(25),
            "dialog": [{"question": text(9), "answer": text(11)} for _ in range(10)],
        }
        for _ in range(count)
    ]


def write_workload(folder: Path, videos: int, made_up: bool = False) -> tuple[list[str], str]:
    """Give the overrides that read it, and a description."""
    rng = np.random.default_rng(0)
    chosen, origin = dialogs(videos, made_up)
    (folder / "dialogs.json").write_text(json.dumps({"dialogs": chosen}))
    for name, stream in AVSD_STREAMS.items():
        (folder / name).mkdir()
        for dialog in chosen:
            rows = rng.random((rng.integers(*REAL_LENGTHS[name]), stream["width"]), np.float32)
            np.save(folder / name / f"{dialog['image_id']}.npy", rows)
    overrides = [f"dataset.train={folder}/dialogs.json", f"dataset.features={folder}", f"processed={folder}/processed"]
    return overrides, f"{origin}, four made-up streams of real widths and lengths"


def made_up_texts() -> list[str]:
    """Enough to train a tokenizer in which each word of the made-up dialogs is one token."""
    return [turn[key] for dialog in _made_up_dialogs(20) for turn in dialog["dialog"] for key in turn]


def random_backbone(folder: Path, size: str) -> list[str]:
    """BART of that shape, with random weights and a tokenizer made here, so nothing is downloaded."""
    from tokenizers import ByteLevelBPETokenizer

    width, layers, heads = SHAPES[size]
    tokenizer = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator(made_up_texts(), special_tokens=special, show_progress=False)
    config = {"model_type": "bart", "d_model": width, "attention_dropout": 0.1, "activation_dropout": 0.1}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": layers, f"{side}_attention_heads": heads, f"{side}_ffn_dim": 4 * width}
    (folder / "backbone").mkdir()
    (folder / "backbone/config.json").write_text(json.dumps(config | {"vocab_size": 500 if width < 100 else 50272}))
    tokenizer.save_model(str(folder / "backbone"))
    return [f"backbone.name={folder}/backbone", "backbone.pretrained=false"]


def random_llama(folder: Path) -> list[str]:
    """A tiny Llama with random weights, on the tokenizer of the `random_backbone` in that folder."""
    from transformers import AutoTokenizer, LlamaConfig

    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "backbone")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder / "llama")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaConfig(**shape, num_key_value_heads=2, vocab_size=len(tokenizer)).save_pretrained(folder / "llama")
    return [f"backbone.name={folder / 'llama'}", "input.history=null"]


def random_t5(folder: Path) -> list[str]:
    """A tiny T5, on the same tokenizer."""
    from transformers import AutoTokenizer, T5Config

    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "backbone")
    tokenizer.save_pretrained(folder / "t5")
    shape: Any = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2}
    T5Config(**shape, vocab_size=len(tokenizer)).save_pretrained(folder / "t5")
    return [f"backbone.name={folder / 't5'}"]


def hardware(device: str = "cpu") -> str:
    import torch

    name = torch.cuda.get_device_name() if device == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {torch.get_num_threads()} CPU threads, {platform.system()}, torch {torch.__version__}"


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's memory at the fork
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def with_range(values: dict[str, float], style: str = ".2f") -> str:
    return f"{values['median']:{style}} ({values['least']:{style}} to {values['most']:{style}})"
