"""Real MCP servers, as commands and on loopback."""

import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response

import ray_rlhf
from ray_rlhf import InputError, McpServer
from ray_rlhf.core import notices
from ray_rlhf.core.errors import EpisodeError
from ray_rlhf.core.input_limits import Limit
from ray_rlhf.envs.episode import EpisodeRunner
from ray_rlhf.envs.mcp import ServerFailed, client_of, transports
from ray_rlhf.envs.schemas import describe
from ray_rlhf.text.replies import Call
from tests import kit
from tests.config.test_secrets import holding
from tests.envs import mcp_server
from tests.envs.test_episode import call, player, results

COMMAND = "python mcp_server.py"


class Gateway:
    """In front of the server. It answers the next POSTs with `statuses`, where None passes one on.

    With `sessions` it speaks only the protocol of 2025, which has them.
    """

    def __init__(self, sessions, **options):
        self.app, self.sessions = mcp_server.new_server().streamable_http_app(**options), sessions
        self.statuses, self.requests = [], []

    async def __call__(self, scope, receive, send):
        status = None
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            self.requests.append((scope["method"], headers))
            if self.sessions and headers.get("mcp-method") == "server/discover":
                status = 400
            elif self.statuses and scope["method"] == "POST":
                status = self.statuses.pop(0)
        scope["path"] = "/mcp"
        if status == "silence":
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await (Response("no", status) if status else self.app)(scope, receive, send)


@contextmanager
def serving(sessions=True, **options):
    gateway = Gateway(sessions, **options)
    server = uvicorn.Server(uvicorn.Config(gateway, log_config=None, timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        gateway.url = f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
        thread.start()
        try:
            yield gateway
        finally:
            server.should_exit = True
            thread.join()


def connected(address, timeout=30, **settings):
    return closing(client_of(McpServer(mcp=address, **settings), timeout))


def failure(client, name, **arguments):
    with pytest.raises(ServerFailed) as raised:
        client.call(name, **arguments)
    return raised.value.kind, str(raised.value)


def test_each_episode_has_its_own_copy_of_a_command_with_only_the_named_variables(
    project, gpt2, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for-the-bucket")
    monkeypatch.setenv("NAMED", "for-the-server")
    server = {"mcp": COMMAND, "env": {"TOKEN": "${env:NAMED}", "MODE": "quiet"}}
    with player(gpt2, tools=[server]) as play:
        first = play(call("count"), call("count"), call("environment"), "done")
        second = play(call("count"), call("crash"))
        running = psutil.Process().children(recursive=True)
        commands = [process.as_dict(["cmdline"])["cmdline"] or [] for process in running]
        assert not any("mcp_server.py" in command for command in commands)
    *counts, environment = results(first)
    assert counts == ["1", "2"] and results(second) == ["1"]
    assert "TOKEN=${env:NAMED}" in environment and "MODE=quiet" in environment
    names = {word.partition("=")[0] for word in environment.split() if "=" in word}
    usual = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}  # Python sets the last
    assert names - usual == {"TOKEN", "MODE"}
    assert "was lost during 'crash'" in second.failure.message and not second.failure.fatal


def test_an_episodes_session_has_the_headers_and_outlasts_an_outage(project, gpt2, monkeypatch):
    monkeypatch.setenv("NAMED", "for-the-server")
    with serving() as gateway:
        server = {"mcp": gateway.url, "headers": {"Authorization": "Bearer ${env:NAMED}"}}
        with player(gpt2, tools=[server], timeout=2) as play:
            first = play(call("count"), call("count"), "done")
            gateway.statuses = [503, 429, 503, 503]  # which take longer than the timeout
            second = play(call("count"), "done")
            assert results(first) == ["1", "2"] and results(second) == ["1"]
            assert not second.errors and not second.failure
            assert "failed (status 429); retrying" in " ".join(notices.take())
            assert [method for method, _ in gateway.requests].count("DELETE") == 3
            gateway.statuses = [401]
            with pytest.raises(EpisodeError, match="status 401; give it a valid token"):
                play(call("count"), "done")
    assert {sent["authorization"] for _, sent in gateway.requests} == {"Bearer for-the-server"}


def test_a_run_whose_server_fails_for_good_is_saved_and_goes_on(project, monkeypatch, capsys):
    """Its episodes run side by side. They share sessions only once the server is stateless."""

    def always_counting(runner, turn, message, calls, answer=EpisodeRunner._answer):
        return answer(runner, turn, message, [Call("count", {})])

    class Revoke:
        def on_step(self, step, metrics):
            gateway.statuses = [403] * 99 * step

    monkeypatch.setattr(EpisodeRunner, "_answer", always_counting)
    with serving() as gateway:
        url = gateway.url.replace("/mcp", "/s3cret-path/mcp")
        given = ["cluster.inline=true", "model.chat_template=tools.jinja", "train.batch_size=4"]
        given += [f"env={{tools: [{{mcp: '{url}', only: [count]}}], max_turns: 2, workers: 2}}"]
        given += ["data.eval=null", "train.steps=2", "train.log_samples=4"]
        with pytest.raises(EpisodeError, match="status 403") as raised:
            ray_rlhf.train("tiny.yaml", given, callbacks=Revoke())
        gateway.statuses = []
        ray_rlhf.train("tiny.yaml", [*given, "env.tools.0.stateless=true"])
    printed, run = capsys.readouterr().out, Path("runs/tiny")
    assert "Resuming from the checkpoint of step 1" in printed
    counts = [
        [message["content"] for message in sample["messages"] if message["role"] == "tool"]
        for sample in kit.json_lines(run / "samples.jsonl")
    ]
    assert counts[:4] == [["1", "2"]] * 4 != counts[4:]
    assert {path.name for path in holding("s3cret")} == {"config.yaml"}
    assert "s3cret" not in f"{printed} {raised.value}" and (run / "report.html").exists()


@pytest.mark.parametrize("sessions", [False, True])
def test_every_page_of_tools_and_every_kind_of_content_is_shown(sessions):
    file = {"uri": "file:///a.txt", "mimeType": "text/plain"}
    shown = {
        "plain": {"type": "text", "text": "plain"},
        "": {"type": "text", "text": "not for the model", "annotations": {"audience": ["user"]}},
        "[image: image/png, 3 bytes]": {"type": "image", "data": "YWJj", "mimeType": "image/png"},
        "[audio: audio/wav, 2 bytes]": {"type": "audio", "data": "YWI=", "mimeType": "audio/wav"},
        "[link: file:///a.txt, a, text/plain]": {"type": "resource_link", "name": "a", **file},
        "[resource: file:///a.txt]\nhi": {"type": "resource", "resource": file | {"text": "hi"}},
        "[resource: file:///a.txt]\nab": {"type": "resource", "resource": file | {"blob": "YWI="}},
        "[resource: file:///a.txt, text/plain, 1 bytes]": {
            "type": "resource",
            "resource": file | {"blob": "/w=="},
        },
    }
    with serving(sessions) as gateway, connected(gateway.url) as client:
        assert list(client.schemas()) == mcp_server.TOOLS
        whole = client.call("reply", content=list(shown.values()), structuredContent={"n": 1})
        assert whole == "\n".join(filter(None, shown))
        assert client.call("reply", content=[], structuredContent={"é": 1}) == '{"é": 1}'
        assert client.call("reply", content=[]) == ""
        with pytest.raises(RuntimeError, match="plain"):
            client.call("reply", content=[shown["plain"]], isError=True)
        assert len(client.call("large", size=2**21)) == 2**21  # above the SDK's own limit


def test_a_servers_failures_are_told_from_the_policys():
    with serving() as gateway, connected(gateway.url, timeout=2) as client:
        gateway.statuses = [None, 503]  # of the handshake's notification
        assert client.call("count") == "1"
        for outage in [429], [500], ["silence"] * 3:  # to the call, its cancellation and a probe
            gateway.statuses = outage
            assert client.call("large", size=1) == "x"
        assert client.call("count") == "2"
        assert failure(client, "hang")[0] == "timeout"
        gateway.statuses = [404]
        kind, message = failure(client, "count")
        assert kind == "service" and "ended an episode's session" in message
        client.server = client.server.model_copy(update={"stateless": True})
        gateway.statuses = [404]
        assert client.call("count") == "1"
        gateway.statuses, client.service.seconds = [503] * 9, 0.1
        kind, message = failure(client, "count")
        assert kind == "service" and message.endswith("failed: status 503")


def test_a_server_that_is_away_is_refused_at_the_start_and_awaited_later(gpt2):
    with serving() as gateway:
        pass
    with pytest.raises(InputError, match=r"the MCP server 127.0.0.1:\d+ failed"):
        describe(kit.settings(gpt2, env={"tools": [{"mcp": gateway.url}]}).env)
    assert not notices.take()
    with connected(gateway.url) as client:
        client.service.retries = 1
        assert failure(client, "count")[0] == "service" and "retrying" in notices.take()[0]


@pytest.mark.parametrize("form", ["a command", "events", "JSON"])
def test_a_reply_over_the_limit_fails_its_episode(project, monkeypatch, form):
    monkeypatch.setattr(transports, "REPLY_SIZE", Limit(100_000, "bytes"))
    with (
        serving(json_response=form == "JSON") as gateway,
        connected(COMMAND if form == "a command" else gateway.url) as client,
    ):
        assert [len(client.call("large", size=90_000)) for _ in range(2)] == [90_000] * 2
        kind, message = failure(client, "large", size=200_000)
    assert kind == "unusable" and "over the limit of 100,000 bytes" in message


@pytest.mark.parametrize(
    "server", [{"mcp": "serve", "headers": {"A": "b"}}, {"mcp": "http://host", "env": {"A": "b"}}]
)
def test_a_setting_of_the_other_transport_is_refused(server):
    with pytest.raises(InputError, match=r"(is|are) for a (command|URL)"):
        kit.settings(env={"tools": [server]})
