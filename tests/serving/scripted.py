"""An endpoint whose backend delivers what a test tells it to."""

import http.client
import json
import queue
import threading
from contextlib import closing, contextmanager

import openai

from ray_rlhf.serving.calls import ApiError, Completion, wrong_key
from ray_rlhf.serving.endpoint import Endpoint

WAIT = 20  # seconds; only a failing test waits so long
ASKED = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "chat/completions": {"model": "org/run", "messages": ASKED},
    "completions": {"model": "org/run", "prompt": "Hi"},
    "responses": {"model": "org/run", "input": "Hi"},
}


def reply(content="Hello", reasoning="", calls=(), reason=None, logprobs=None):
    """`calls` are pairs of a name and its arguments."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
    return Completion(message, reason or ("tool_calls" if calls else "stop"), 3, 5, logprobs)


class Scripted:
    """`script` gives a call's events, and another thread delivers them.

    A call that they do not end stays open, and its `deliver` is put in `open`.
    """

    def __init__(self):
        self.script = lambda call: [reply()]
        self.calls, self.open, self.cancelled = [], queue.Queue(), queue.Queue()
        self.endpoint = Endpoint(self)
        self.client = openai.OpenAI(
            base_url=self.endpoint.base_url, api_key="key", max_retries=0, timeout=WAIT
        )

    def models(self, key):
        if key not in ("key", "other"):
            raise wrong_key()
        return ["org/run"]

    def submit(self, key, call, deliver):
        if call.model not in self.models(key):
            raise ApiError("No such model.", 404, "model_not_found", "model")
        events = self.script(call)
        self.calls.append(call)
        threading.Thread(target=self._deliver, args=(events, deliver)).start()
        return lambda: self.cancelled.put(call)

    def close(self):
        self.client.close()
        self.endpoint.close()

    @contextmanager
    def sent(self, path, body=None, headers=None, method="POST"):
        """The connection, once the request is on its way. A dict adds to the path's request."""
        if body is None or isinstance(body, dict):
            body = json.dumps(REQUESTS.get(path, {}) | (body or {}))
        usual = {"Authorization": "Bearer key", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", self.endpoint.port, timeout=WAIT)
        with closing(connection):
            connection.request(method, f"/v1/{path}", body, usual | (headers or {}))
            yield connection

    def post(self, path, body=None, headers=None, method="POST"):
        """The status, and the JSON of the body or of each event."""
        with self.sent(path, body, headers, method) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.headers.get_content_type() == "application/json":
            return response.status, json.loads(text)
        data = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
        return response.status, [text if text == "[DONE]" else json.loads(text) for text in data]

    def refusal(self, path, body=None, headers=None, method="POST"):
        """The status, the error's code and its parameter."""
        status, answer = self.post(path, body, headers, method)
        error = openai.types.ErrorObject.model_validate(answer["error"])
        return status, error.code, error.param

    def _deliver(self, events, deliver):
        event = None
        for event in events:
            deliver(event)
        if not isinstance(event, Completion | ApiError):
            self.open.put(deliver)
