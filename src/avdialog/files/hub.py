"""Loading by name from a folder, from the Hugging Face cache, or from the hub if it can be reached."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from avdialog.errors import UserError, first_line, import_extra, some_of
from avdialog.files.text import read_own_json

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
HUB_TIMEOUT_SECONDS = 10
ADAPTER_CONFIG = "adapter_config.json"  # marks a folder that holds a PEFT adapter

# What a tokenizer, a processor and `generate` read.
SMALL_FILES = [
    "chat_template*",
    "additional_chat_templates/*",
    "*processor_config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*",
    "merges.txt",
]


def from_pretrained(load: Callable[..., Loaded], name: str, **options: Any) -> Loaded:
    """Call a `from_pretrained` on a folder or a hub name. What is cached needs no network."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist.")
    try:
        if not folder.is_dir():
            _add_small_files(name, options.get("revision"))
        try:
            return load(name, local_files_only=True, **options)
        except Exception:  # what is not cached fails in many ways: a tokenizer's is a ValueError, for one
            if _is_adapter_alone(folder):
                return from_pretrained(load, _base_of(folder), **options)
            if folder.is_dir():
                raise
            _check_reachable(name)
        return load(name, **options)
    except UserError:
        raise
    except Exception as error:  # each file format's library has errors of its own
        if _is_gated(error):
            raise UserError(
                f"{name} is a gated model. Accept its terms at https://huggingface.co/{name}, "
                "and then log in with `hf auth login`, or set HF_TOKEN."
            ) from error
        raise UserError(f"Cannot load the model {name}: {first_line(error)}") from error


def _add_small_files(name: str, revision: str | None) -> None:
    """Complete a cached model. Offline, the library takes a file that is not cached for one that the model lacks."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str):
        _complete_snapshot(name, Path(config).parent)


@cache  # so that a hub that does not answer is waited for only once
def _complete_snapshot(name: str, snapshot: Path) -> None:
    from huggingface_hub import snapshot_download

    if _missing_small_files(name, snapshot) == []:
        return
    try:
        _check_reachable(name)
        snapshot_download(name, revision=snapshot.name, allow_patterns=SMALL_FILES)
    except Exception as error:
        missing = _missing_small_files(name, snapshot) or []
        if any("chat_template" in file for file in missing):  # the model would be given another prompt
            raise
        if not isinstance(error, UserError):  # with no network, what is cached must do
            log.warning("The cached copy of %s may lack some of its files: %s", name, first_line(error))


def _missing_small_files(name: str, snapshot: Path) -> list[str] | None:
    """None if that is unknown, as only `snapshot_download` caches the list of a model's files."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import filter_repo_objects

    try:
        listed = [file.path for file in get_cached_repo_tree(name, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        return None
    return [file for file in filter_repo_objects(listed, allow_patterns=SMALL_FILES) if not (snapshot / file).exists()]


def _is_gated(error: BaseException | None) -> bool:
    from huggingface_hub.errors import GatedRepoError

    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def load_weights(model_class: Any, name: str, **options: Any) -> Any:
    """A pretrained model with all its weights, on torch's own kernels: by default, a GPU would fetch the hub's."""
    folder = Path(name).expanduser()
    if _is_adapter_alone(folder) and options.get("device_map") == "meta":  # only its model may need a download
        return load_weights(model_class, _base_of(folder), **options)
    if (folder / ADAPTER_CONFIG).is_file():
        options.pop("device_map", None)
        return _with_adapter_merged(model_class, folder, options)
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else even a cached `.bin` model calls the hub
    options = {"dtype": "float32", "use_kernels": False, "output_loading_info": True} | options
    with _bars_only_in_a_terminal():
        model, report = from_pretrained(model_class.from_pretrained, name, **options)
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the weights {some_of(sorted(report['missing_keys']))}.")
    if getattr(model, "peft_config", None):
        raise UserError(f"{name} holds a PEFT adapter. Save it with `hf download --local-dir`, and name that folder.")
    return model


@contextmanager
def _bars_only_in_a_terminal() -> Iterator[None]:
    """Keep the library's "Loading weights" out of logs and notebooks, and then leave its bars as they were."""
    from transformers.utils.logging import set_tqdm_hook

    def make_bar(bar_class: Any, arguments: Any, options: dict[str, Any]) -> Any:
        hidden = {} if sys.stderr.isatty() else {"disable": True}
        return bar_class(*arguments, **options | hidden)

    earlier = set_tqdm_hook(make_bar)
    try:
        yield
    finally:
        set_tqdm_hook(earlier)


def _with_adapter_merged(model_class: Any, folder: Path, options: dict[str, Any]) -> Any:
    """The model in the folder, or else the one that its adapter names, with that adapter merged into its weights."""
    import torch

    peft = import_extra("peft", "lora", f"The adapter in {folder}")
    if _is_adapter_alone(folder):
        base = load_weights(model_class, _base_of(folder), **options)
    else:
        with tempfile.TemporaryDirectory() as without_adapter:  # or the library would attach it, unmerged
            for path in folder.iterdir():
                if path.name != ADAPTER_CONFIG:
                    Path(without_adapter, path.name).symlink_to(path.resolve())
            base = load_weights(model_class, without_adapter, **options)
    try:
        with torch.random.fork_rng(devices=[]):  # so that a run's new weights are drawn as for the merged model
            merged = peft.PeftModel.from_pretrained(base, str(folder), torch_device="cpu").merge_and_unload()
    except Exception as error:  # each kind of adapter has errors of its own
        raise UserError(f"The adapter in {folder} cannot be merged into its model: {first_line(error)}") from error
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_()


def _is_adapter_alone(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()


def _base_of(adapter: Path) -> str:
    """The name of the model that an adapter was trained on."""
    base = read_own_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base or Path(base).resolve() == adapter.resolve():
        raise UserError(f"{adapter} holds an adapter alone, and its {ADAPTER_CONFIG} names no model to put it on.")
    return base


def hub_revision(name: str) -> str | None:
    """The commit of a hub model that is in the cache. A folder has none."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).expanduser().exists():
        return None
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def download_folder(name: str, patterns: list[str]) -> Path:
    """The cached copy of some of a hub repository's files."""
    from huggingface_hub import snapshot_download

    return Path(from_pretrained(snapshot_download, name, allow_patterns=patterns))


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    def load(source: str, **options: Any) -> Any:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
        for file in ["tokenizer.json", *tokenizer.vocab_files_names.values()]:
            if cached_file(source, file, _raise_exceptions_for_missing_entries=False, **options):
                return tokenizer
        raise OSError("its tokenizer files are missing")  # the library has made one up, to which every word is unknown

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
