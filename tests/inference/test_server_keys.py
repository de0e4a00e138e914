import openai
import pytest

from avdialog import UserError
from avdialog.config.settings import PretrainedSettings
from avdialog.inference import chat_protocol
from avdialog.inference.chat_protocol import ChatClient, key_for
from tests.mock_server import MockServer, status

HELLO = [{"role": "user", "content": "hello?"}]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example:8443/v1")
    monkeypatch.setenv("OTHER_KEY", "for-another")


@pytest.mark.parametrize(
    "url",
    [
        *("https://api.openai.com/v1", "https://eu.api.openai.com/v1", "https://GATEWAY.example:8443/v2/"),
        *("http://localhost:8000/v1", "http://127.0.0.1:1/v1", "http://[::1]:8000/v1"),
    ],
)
def test_openais_key_goes_to_openai_to_the_named_address_and_to_this_machine(url):
    assert key_for(url, None) == ("OPENAI_API_KEY", "for-openai")


@pytest.mark.parametrize(
    "url",
    [
        *("http://api.openai.com/v1", "https://api.openai.com.other.example/v1", "https://notapi.openai.com/v1"),
        *("https://api.openai.com@other.example/v1", "https://other.example/api.openai.com"),
        *("https://gateway.example/v1", "http://gateway.example:8443/v1", "http://localhost.other.example/v1"),
        *("http://127.0.0.1.other.example/v1", "http://192.0.2.1/v1"),
    ],
)
def test_any_other_server_gets_only_the_key_that_is_named_for_it(url):
    assert key_for(url, None)[1] == ""
    assert key_for(url, "OTHER_KEY") == ("OTHER_KEY", "for-another")


def test_a_variable_that_is_not_set_is_refused_and_not_quoted():
    with pytest.raises(UserError, match="key_variable must name") as refusal:
        key_for("http://localhost/v1", "pasted_secret")
    assert "pasted_secret" not in str(refusal.value)


def test_nothing_else_of_openais_environment_reaches_another_server(monkeypatch):
    monkeypatch.setattr(chat_protocol, "_is_this_machine", lambda host: False)  # so that the mock counts as another's
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: for-openai\nauthorization: Bearer for-openai")
    sent = []
    monkeypatch.setattr(openai.OpenAI, "_prepare_request", lambda self, request: sent.append(request.headers))
    with MockServer() as server:
        assert ChatClient(server.url, "m", PretrainedSettings(key_variable="OTHER_KEY")).ask(HELLO, 8).text == "A"
        server.usual = status(401)
        assert "pretrained.key_variable" in ChatClient(server.url, "m", PretrainedSettings()).ask(HELLO, 8).failure
    assert server.keys == {"Bearer for-another", "Bearer none"}
    assert len(sent) == 2 and not any("for-openai" in value for headers in sent for value in headers.values())
