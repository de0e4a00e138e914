"""A cluster whose nodes have no network. The hub is a server on loopback, which is gone when training starts."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers as hf
from huggingface_hub import constants, hf_hub_download

from avdialog.errors import UserError
from avdialog.files import hub
from tests.helpers import QUICK, read, spec_of, write

TRAIN_AND_SCORE = """
import sys
from avdialog.cli.main import run
sys.exit(run(["train", "--tag", "a", *sys.argv[1:]]) or run(["evaluate", "--no-meteor"]))
"""


class Hub(BaseHTTPRequestHandler):
    folder = Path("backbone")
    is_gated = False

    def do_HEAD(self):
        address, path = self.path.partition("?")[0].rstrip("/"), self.folder / self.path.split("/", 5)[-1]
        names = [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file()]
        if "/resolve/" in self.path and self.is_gated:
            body, status = b"{}", 401
        elif "/resolve/" in self.path and path.is_file():
            body, status = path.read_bytes(), 200
        elif address.endswith(("lab/tiny", "revision/main")):
            files = [{"rfilename": name} for name in names]
            body, status = json.dumps({"id": "lab/tiny", "sha": "a" * 40, "siblings": files}).encode(), 200
        elif address.endswith("tree/" + "a" * 40):
            files = [
                {"type": "file", "path": n, "size": (self.folder / n).stat().st_size, "oid": "b" * 40} for n in names
            ]
            body, status = json.dumps(files).encode(), 200
        else:
            body, status = b"{}", 404
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40, "Content-Length": len(body)}
        if status != 200:
            headers["X-Error-Code"] = {401: "GatedRepo", 404: "EntryNotFound"}[status]
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.mark.slow
def test_one_command_caches_all_that_training_and_scoring_need(workspace, tmp_path):
    spec = spec_of()
    spec.family.auto_class.from_config(spec.config).save_pretrained("backbone")
    overrides = ["backbone.name=lab/tiny", "backbone.pretrained=true", *QUICK, "train.max_steps=2"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_HOME": str(tmp_path / "cache"),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "PATH": os.environ["PATH"],
        }
        subprocess.run(
            [sys.executable, "-m", "avdialog", "check", "--download", *overrides],
            env=environment,
            check=True,
            timeout=300,
        )
        server.shutdown()
    subprocess.run([sys.executable, "-c", TRAIN_AND_SCORE, *overrides], env=environment, check=True, timeout=300)
    assert "CIDEr" in read("models/a/dstc7/scores.json")["scores"]


def test_whatever_the_library_raises_for_what_is_not_cached_leads_to_a_download(monkeypatch):
    def load(name, local_files_only=False):
        if local_files_only:
            raise ValueError("Couldn't instantiate the backend tokenizer")
        return name

    monkeypatch.setattr(hub, "_check_reachable", lambda name: None)
    assert hub.from_pretrained(load, "lab/tiny") == "lab/tiny"


@pytest.fixture
def online(tmp_path, monkeypatch):
    """An empty cache, and the hub, whose model has a chat template in a file of the processor's."""
    monkeypatch.chdir(tmp_path)
    hf.LlamaConfig().save_pretrained("backbone")
    write(Path("backbone/chat_template.json"), {"chat_template": "with a video"})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


def cached_template():
    hub._complete_snapshot.cache_clear()  # as in a new process
    found, _ = hub.from_pretrained(hf.ProcessorMixin.get_processor_dict, "lab/tiny")
    return found.get("chat_template")


def test_a_model_that_is_cached_in_part_gets_its_template_and_then_needs_no_hub(online, monkeypatch):
    config = hf_hub_download("lab/tiny", "config.json")
    assert cached_template() == "with a video"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cached_template() == "with a video"
    Path(config).with_name("chat_template.json").unlink()
    with pytest.raises(UserError, match="is not cached whole"):
        cached_template()


def test_a_gated_model_says_to_log_in(online, monkeypatch):
    monkeypatch.setattr(Hub, "is_gated", True)
    with pytest.raises(UserError, match=r"lab/tiny is a gated model.*hf auth login"):
        hub.from_pretrained(hf.AutoConfig.from_pretrained, "lab/tiny")
