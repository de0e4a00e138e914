"""Write docs/settings.md from the settings' definitions: python docs/settings.py"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic_core import to_jsonable_python

from avdialog.config.aliases import ALIASES
from avdialog.config.load import inner_block
from avdialog.config.settings import STORED_ONLY, Block, Settings

INTRODUCTION = """\
# Settings

A preset is a named block in a HOCON file. `--model NAME` takes it from `--config FILE`, else from `config/*.conf` in
the current folder, else from the shipped presets. Any setting can follow a command as `key=value`.

```hocon
mine {
  extends = mixer_base
  streams.sam = null
  optim.backbone_lr = 3e-5
}
```

- Every preset starts from the defaults below and AVSD's four streams. Paths are relative to the current folder.
- `include "other.conf"` and `${…}` work in files. What is included must be a local file, and exist. In an override,
  `${…}` names an environment variable.
- A dataset in a mixture, and a `--benchmark` that names its own `train` or `test`, get none of AVSD's files by default.
- The published program's flat names work in files and overrides. Those with no meaning here are named in a notice;
  any other unknown key is an error. `bart_size` also sets `mixer.every` and `mixer.mlp_layers` for that size.
- `evaluate` starts from the settings that the run was trained with.

| preset | what it is |
|---|---|
| `mixer` | the published recipe, on bart-large |
| `mixer_base` | on bart-base |
| `mixer_dstc10` | without captions, which DSTC10's test set lacks |
| `mixer_official` | for the organisers' downloads: no `sam`, and silent videos masked |
| `bart` | no mixer |
| `mixer_text`, `bart_text` | bart-base with no streams |
| `mixer_knn` and others | the [ablations](model.md#ablations) |
| `mixer_nextqa`, `mixer_nextqa_choice`, `mixer_music_avqa`, `mixer_simmc` | [other benchmarks](benchmarks.md) |
| `daily_omni`, `avqa` and others | datasets alone, for [`--benchmark`](benchmarks.md#benchmarks-that-are-tables) |
| `mixer_t5` | on Flan-T5 base |
| `smolvlm`, `qwen_vl_7b` and others | a [video-language model](video.md#fine-tuning-a-video-language-model) |
| `mixer_smollm`, `mixer_smollm_text` | a [decoder-only backbone](model.md#decoder-only-backbones) |
| `mixer_video`, `mixer_video_large` | streams [extracted from video files](video.md), on a laptop or a GPU |
| `mixer_clips` | a small model for [a few hundred short clips](video.md#training-on-your-own-videos), on a laptop |
| `mixer_long` | the same for [questions with a time](dialog.md#time), with a window of ten seconds |
| `pretrained` | what `--pretrained` starts from |

The tables below give the defaults, which a preset may change; `config/` has the presets.
"""


def section(block: type[Block], prefix: str) -> Iterator[str]:
    yield f"\n## {f'`{prefix[:-1]}`' if prefix else 'General'}\n\n{block.__doc__}\n"
    yield "| setting | default | published name | meaning |\n|---|---|---|---|"
    inner = []
    for name, field in block.model_fields.items():
        if prefix + name in STORED_ONLY:
            continue
        child, named = inner_block(field.annotation)
        if child and not named:
            inner.append((child, f"{prefix}{name}."))
            continue
        if child and name != "mixture":
            inner.append((child, f"{prefix}{name}.NAME."))
        default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
        pattern = re.escape(prefix + name).replace("NAME", r"\w+") + ("$" if child else r"($|\.)")
        aliases = [f"`{alias}`" for alias, target in ALIASES.items() if re.match(pattern, target)]
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        meaning = " ".join((field.description or "").split())
        yield f"| `{name}` | {'' if child else default} | {', '.join(aliases)} | {meaning}{listed} |"
    for child, child_prefix in inner:
        yield from section(child, child_prefix)


def page() -> str:
    return INTRODUCTION + "\n".join(section(Settings, "")) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
