"""A server of OpenAI's chat protocol on loopback, whose replies have the form of `transformers serve`'s."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRIAL = "Say OK."


def completion(text, finish_reason="stop", **message):
    def reply(server, request):
        message_sent = {"content": text, "role": "assistant", **message}
        body = {
            "id": "req_0",
            "choices": [{"finish_reason": finish_reason, "index": 0, "message": message_sent}],
            "created": 0,
            "model": f"{request['model']}@main",
            "object": "chat.completion",
        }
        if server.counts_tokens:
            prompt = server.count_tokens(request)
            body["usage"] = {"completion_tokens": 2, "prompt_tokens": prompt, "total_tokens": prompt + 2}
        return 200, body

    return reply


def status(code, detail="no"):
    return lambda server, request: (code, {"detail": detail})


def stall(server, request):
    """No reply, for as long as the server runs."""
    server.stopping.wait()
    return 500, {}


def parts_of(request, kind):
    parts = []
    for message in request["messages"]:
        content = message["content"]
        parts += content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [part[kind] for part in parts if part["type"] == kind]


def question_of(request):
    """The last line that ends with a question mark, or else the whole text. A trial's is `TRIAL`."""
    text = parts_of(request, "text")[-1]
    return next((line for line in reversed(text.splitlines()) if line.endswith("?")), text)


class MockServer(ThreadingHTTPServer):
    """`script` has the next replies to a question. When they are used up, `usual` replies."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = {}
        self.usual = completion("A")
        self.takes = {"image_url", "input_audio"}
        self.most_parts = 1000  # more pictures and sounds than these are dropped
        self.objection = lambda request: None  # the error with which it rejects a request, even a trial
        self.counts_tokens = True
        self.requests = []  # all but the trials
        self.keys = set()
        self.retry_after_ms = 1
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that has timed out is gone."""

    @property
    def asked(self):
        return Counter(map(question_of, self.requests))

    def count_tokens(self, request):
        return 10 + 100 * min(self.most_parts, sum(len(parts_of(request, kind)) for kind in self.takes))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.keys.add(self.headers["Authorization"])
        objection = server.objection(request)
        if objection:
            return self.send(400, {"error": {"message": objection}})
        question = question_of(request)
        usual = completion("OK")
        if question != TRIAL:
            server.requests.append(request)
            usual = server.usual
        reply = server.script[question].pop(0) if server.script.get(question) else usual
        code, body = reply(server, request) if self.path == "/v1/chat/completions" else (404, {"detail": "Not Found"})
        return self.send(code, body)

    def send(self, code, body):
        """A body that is a string is sent as it is, as a stream's events are."""
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", str(self.server.retry_after_ms))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
