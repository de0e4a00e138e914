"""Fixtures for all the tests. Nothing here imports torch until a test asks for a trained run."""

import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from avdialog.cli.main import run
from avdialog.demo.setup import make_demo_workspace
from tests.helpers import BROWSER, QUICK, browser_of

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # set it to run the tests on a GPU

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")

BEYOND_PIP = {"browser", "java", "nltk_data"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """`make test` needs nothing but pip, so a test with a fixture that needs more is slow."""
    for item in items:
        if BEYOND_PIP & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def testdata(pytestconfig):
    folder = os.environ.get("AVDIALOG_TESTDATA")
    if not folder:
        pytest.skip("needs the real dialogs and expected values: set AVDIALOG_TESTDATA to their folder")
    return (pytestconfig.invocation_params.dir / folder).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small demo workspace. Tests copy it before they change it."""
    folder = tmp_path_factory.mktemp("corpus") / "work space"
    make_demo_workspace(folder, train=12, val=3, test=14)
    return folder


@pytest.fixture
def workspace(corpus, tmp_path, monkeypatch):
    folder = shutil.copytree(corpus, tmp_path / "work space")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def trained_once(corpus, tmp_path_factory):
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("trained") / "work space")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run(["train", "--tag", "small", *QUICK, "train.max_steps=24", "train.keep_epochs=2"]) == 0
    return folder / "models/small"


@pytest.fixture
def trained(trained_once, workspace):
    """The workspace's only run, copied from where it was trained."""
    return shutil.copytree(trained_once, Path("models/small"))


@pytest.fixture
def ideas(workspace, monkeypatch):
    """The tests' plugins, as the module `ideas` in the workspace."""
    shutil.copy(Path(__file__).with_name("ideas.py"), workspace)
    monkeypatch.syspath_prepend(workspace)


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs chromium or google-chrome on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield browser_of(playwright)


@pytest.fixture(scope="session")
def java():
    if not shutil.which("java"):
        pytest.skip("needs Java")


@pytest.fixture(scope="session")
def nltk_data():
    from tests.install_nltk_data import is_installed

    if not is_installed():
        pytest.fail("needs NLTK's data: python tests/install_nltk_data.py")


@pytest.fixture
def server():
    from tests.mock_server import MockServer

    with MockServer() as server:
        yield server


@pytest.fixture
def decoded(monkeypatch):
    """How often each packet is read for its decoder."""
    from avdialog.extract import decode

    counts = Counter()
    packets = decode.packets

    def counted(container, stream):
        for packet in packets(container, stream):
            counts[container.name, stream.type, packet.pts] += packet.pts is not None
            yield packet

    monkeypatch.setattr(decode, "packets", counted)
    return counts


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        self.capsys.readouterr()
        result = Result(run([str(argument) for argument in arguments]), *self.capsys.readouterr())
        assert result.code == 0, result.err
        return result

    def refuses(self, *arguments):
        """The message of a command that must exit with 2."""
        self.capsys.readouterr()
        assert run([str(argument) for argument in arguments]) == 2
        return self.capsys.readouterr().err


@pytest.fixture
def cli(capsys):
    return Command(capsys)
