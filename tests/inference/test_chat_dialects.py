import json

import numpy as np
import pytest

from avdialog.config.settings import ServerSettings
from avdialog.inference.chat_protocol import ChatClient, sound_part, text_part
from tests.mock_server import MockServer, completion, parts_of, status

HELLO = [{"role": "user", "content": "hello?"}]


@pytest.fixture
def server():
    with MockServer() as running:
        yield running


def client_of(server, thinking=False, **fields):
    return ChatClient(server.url, "m", ServerSettings(request=fields, retries=0), thinking, {"type": "object"})


def events(*pieces):
    body = "".join(f"data: {json.dumps(piece)}\n\n" for piece in pieces)
    return lambda server, request: (200, f"{body}data: [DONE]\n\n")


def delta(text, finish_reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}


def test_thinking_is_off_unless_the_user_turns_it_on(server):
    for client in (client_of(server), client_of(server, thinking=True), client_of(server, reasoning_effort="high")):
        client.ask(HELLO)
    switches = [(each.get("reasoning_effort"), each.get("chat_template_kwargs")) for each in server.requests]
    assert switches == [("none", {"enable_thinking": False}), (None, {"enable_thinking": True}), ("high", None)]


@pytest.mark.parametrize(
    ("field", "error"),
    [
        ("chat_template_kwargs", "Unknown parameter: 'chat_template_kwargs'."),
        ("max_tokens", "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."),
        ("max_completion_tokens", "Extra inputs are not permitted: max_completion_tokens"),
        ("response_format", "This model has no JSON schema mode."),
        ("reasoning_effort", "Budget 0 is invalid."),
    ],
)
def test_a_field_that_is_refused_is_left_out_from_then_on(server, field, error):
    client_of(server).ask(HELLO)
    sent = []
    server.objection = lambda request: sent.append(request) or (field in request and error)
    client = client_of(server)
    assert [client.ask(HELLO).text, client.ask(HELLO).text] == ["A", "A"] and len(sent) == 3
    assert server.requests[0].keys() - server.requests[-1].keys() == {field}


def test_what_changes_the_answers_is_left_to_the_user(server):
    server.objection = lambda request: "temperature" in request and "'temperature' does not support 0"
    failure = client_of(server).ask(HELLO).failure
    assert "does not support 0" in failure and "pretrained.request.temperature=null" in failure
    assert client_of(server, temperature=None).ask(HELLO).text == "A"


def test_a_server_that_only_streams_and_wants_sound_as_a_url(server):
    def objection(request):
        if not request.get("stream"):
            return "This model only supports stream mode."
        return not parts_of(request, "input_audio")[0]["data"].startswith("data:;base64,") and "The URL is not valid."

    server.objection = objection
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    server.script = {"what?": [events(delta("a "), delta("dog", "stop"), usage), events(delta("a "))]}
    client = client_of(server)
    asked = [{"role": "user", "content": [sound_part(np.zeros(8)), text_part("what?")]}]
    answer = client.ask(asked)
    assert (answer.text, answer.tokens) == ("a dog", {"prompt": 7, "reply": 2})
    assert client.ask(asked).failure  # a stream that broke off


def test_a_context_that_is_smaller_than_the_next_room_is_used_whole(server):
    cut = status(400, "Could not finish the message because max_tokens or model output limit was reached.")
    server.script = {"hello?": [cut, status(400, "The maximum context length is 4096 tokens.")]}
    assert client_of(server).ask(HELLO).text == "A"
    assert [request.get("max_tokens") for request in server.requests] == [512, 4096, None]


def test_with_thinking_on_a_cut_reply_that_has_no_closing_tag_is_reasoning(server):
    server.script = {"hello?": [completion("B may be", "length")] * 2}
    assert client_of(server, thinking=True).ask(HELLO).text == "A"


def test_odd_replies_are_read_or_fail_alone(server):
    parts = [{"type": "thinking", "thinking": "A?"}, {"type": "text", "text": "B"}]
    server.script = {"hello?": [completion(parts), completion("B \ud83d"), completion(7), status(200)]}
    client = client_of(server)
    answers = [client.ask(HELLO) for _ in range(4)]
    assert [answer.text for answer in answers] == ["B", "B \ufffd", "", ""]
    assert [bool(answer.failure) for answer in answers] == [False, False, True, True]
