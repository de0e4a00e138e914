"""Put the data of WUPS and SIMMC's BLEU in the virtual environment: from NLTK's server, or else from conda-forge."""

import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import nltk

from avdialog import UserError
from avdialog.scoring import overlap
from avdialog.scoring.wups import NLTK_DATA, Wups

CONDA_FOLDERS = ["corpora/wordnet", "corpora/omw-1.4", "corpora/stopwords", "taggers/averaged_perceptron_tagger"]
CONDA_FOLDERS += ["tokenizers/punkt"]


def is_installed():
    try:
        Wups(), overlap.tokenizers()
    except UserError:
        return False
    return True


def install(target):
    socket.setdefaulttimeout(30)
    target.mkdir(exist_ok=True)
    if all(nltk.download(name, str(target), quiet=True) for name in [*NLTK_DATA, overlap.NLTK_DATA]):
        return
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if not conda:
        sys.exit("NLTK's server cannot be reached, and there is no micromamba, mamba or conda to get its data with.")
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "env")
        subprocess.run(
            [conda, "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", "--no-deps", "nltk_data"], check=True
        )
        for name in CONDA_FOLDERS:
            # Without the package's permissions: NLTK refuses files that a group may write.
            shutil.copytree(
                prefix / "lib/nltk_data" / name, target / name, dirs_exist_ok=True, copy_function=shutil.copyfile
            )


if __name__ == "__main__" and not is_installed():
    install(Path(sys.prefix, "nltk_data"))
