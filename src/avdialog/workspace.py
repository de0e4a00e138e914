"""The top level that researchers work in: scripts, presets, docs and folders."""

import shutil
from pathlib import Path

FILES = [
    "train.py",
    "evaluate.py",
    "data/preprocess.py",
    "data/dataset.py",
    "data/README.md",
    "processed/README.md",
    "models/README.md",
]
FOLDERS = ["config", "docs", "data/raw", "data/features", "processed", "models"]


def shipped_root() -> Path:
    """The folder that holds the shipped scripts and presets: the checkout, or its copy in the wheel."""
    package = Path(__file__).parent
    in_wheel = package / "top_level"
    return in_wheel if in_wheel.is_dir() else package.parents[1]


def write_workspace(folder: Path, presets: bool = True) -> list[Path]:
    """Copy the scripts, docs and presets into a folder, and give those written. A file that exists is left as it is."""
    root = shipped_root()
    shipped = list(root.glob("docs/*.md")) + list(root.glob("docs/*.png"))
    if presets:
        shipped += root.glob("config/*.conf")
    names = FILES + sorted(path.relative_to(root).as_posix() for path in shipped)

    for name in FOLDERS:
        (folder / name).mkdir(parents=True, exist_ok=True)
    written = []
    for name in names:
        if not (folder / name).exists():
            shutil.copyfile(root / name, folder / name)
            written.append(folder / name)
    return written
