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

from avdialog.files import hub
from tests.helpers import QUICK, read, spec_of

TRAIN_AND_SCORE = """
import sys
from avdialog.cli.main import run
sys.exit(run(["train", "--tag", "a", *sys.argv[1:]]) or run(["evaluate", "--no-meteor"]))
"""


class Hub(BaseHTTPRequestHandler):
    folder = Path("backbone")

    def do_HEAD(self):
        address, path = self.path.partition("?")[0].rstrip("/"), self.folder / self.path.split("/", 5)[-1]
        names = [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file()]
        if "/resolve/" in self.path and path.is_file():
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
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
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
