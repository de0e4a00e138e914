"""Loading by name from the Hugging Face cache, or the hub if it can be reached."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from avdialog.errors import UserError, first_line, some_of

Loaded = TypeVar("Loaded")
HUB_TIMEOUT_SECONDS = 10


def from_pretrained(load: Callable[..., Loaded], name: str, **options: Any) -> Loaded:
    """Call a `from_pretrained` on a folder or a hub name. What is cached needs no network."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist.")
    try:
        try:
            return load(name, local_files_only=True, **options)
        except Exception:  # what is not cached fails in many ways: a tokenizer's is a ValueError, for one
            if folder.is_dir():
                raise
            _check_reachable(name)
        return load(name, **options)
    except UserError:
        raise
    except Exception as error:  # each file format's library has errors of its own
        raise UserError(f"Cannot load the model {name}: {first_line(error)}") from error


def load_weights(model_class: Any, name: str, **options: Any) -> Any:
    """A pretrained model with all its weights, on torch's own kernels: by default, a GPU would fetch the hub's."""
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else even a cached `.bin` model calls the hub
    options = {"dtype": "float32", "use_kernels": False, "output_loading_info": True} | options
    model, report = from_pretrained(model_class.from_pretrained, name, **options)
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the weights {some_of(sorted(report['missing_keys']))}.")
    return model


def download_folder(name: str, patterns: list[str]) -> Path:
    """The cached copy of some of a hub repository's files."""
    from huggingface_hub import snapshot_download

    return Path(from_pretrained(snapshot_download, name, allow_patterns=patterns))


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    def load(source: str, **options: Any) -> Any:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
        files = dict.fromkeys(["tokenizer.json", *tokenizer.vocab_files_names.values()])
        found = (cached_file(source, file, _raise_exceptions_for_missing_entries=False, **options) for file in files)
        if not any(found):  # the library has then made one up, to which every word is unknown
            raise OSError("its tokenizer files are missing")
        return tokenizer

    tokenizer = from_pretrained(load, name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"{name} has no tokenizer that the `tokenizers` library can run.")
    return tokenizer


def _check_reachable(name: str) -> None:
    """Raise if the hub does not answer. The library's own downloads would retry for minutes."""
    from huggingface_hub import constants, get_session, hf_hub_url

    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        get_session().head(hf_hub_url(name, "config.json"), timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:
        raise UserError(
            f"The model {name} is not a folder, is not cached whole, and the Hugging Face hub cannot be reached "
            f"({error}). "
            "Name a folder, or cache it where there is a network: `avdialog check --model PRESET --download` does "
            f"that for a preset's models, and `hf download {name}` for any."
        ) from error
