"""Who gets in, the limits, and how the command starts and ends. All servers are on loopback."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from starlette.datastructures import Headers
from tiny_chat import chat_model, chat_tokenizer

import packweight as pw
from packweight import cli
from packweight.server.access import Access
from packweight.server.app import BODY_BYTES
from packweight.server.protocol import ApiError

ENDLESS = {"prompt": "secret words", "max_tokens": 2000, "logit_bias": {"256": -100}}


def sent(port, body=None, method="POST", path="/v1/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    return connection


def status(*arguments, **options):
    connection = sent(*arguments, **options)
    response = connection.getresponse()
    if response.status >= 400:
        assert json.loads(response.read())["error"].keys() == {"message", "type", "param", "code"}
    connection.close()
    return response.status


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it did not happen")


def test_foreign_hosts_and_origins_are_refused(served):
    def models(**headers):
        return status(served.port, None, "GET", "/v1/models", **headers)

    assert [models(Host=host) for host in ("localhost:1", "[::1]", "LOCALHOST")] == [200] * 3
    assert {models(Host=host) for host in ("rebound.example", "localhost.example", "192.0.2.1", "", "[")} == {403}
    assert {models(Origin=origin) for origin in ("https://page.example", "null", "http://localhost:3000")} == {403}
    assert status(served.port, None, "GET", "/docs") == 404 and status(served.port, None, "GET") == 405


def test_a_public_address_takes_numbers_and_given_names():
    access = Access("0.0.0.0", hosts=["Models.example"])
    for host in ("192.0.2.1:8000", "models.example"):
        access.check("/v1/models", "GET", Headers({"host": host}))
    with pytest.raises(ApiError, match="Host"):
        access.check("/v1/models", "GET", Headers({"host": "rebound.example"}))


def test_a_key_and_an_allowed_origin(serve):
    port, page = (
        serve(chat_model(), chat_tokenizer(), key="sesame", origins=["http://page.example"]).port,
        "http://page.example",
    )
    body = {"prompt": "a", "max_tokens": 1}
    assert [status(port, body, Authorization=key) for key in ("", "sesame", "Bearer x", "Bearer é")] == [401] * 4
    assert status(port, None, "GET", "/health") == 200
    assert status(port, None, "OPTIONS", Origin=page, Access_Control_Request_Method="POST") == 200
    response = sent(port, body, Authorization="Bearer sesame", Origin=page).getresponse()
    assert (response.status, response.getheader("access-control-allow-origin")) == (200, page)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, rb'{"prompt": "\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=range(7),
)
def test_a_malformed_body(served, body):
    assert status(served.port, body) == 400


def test_a_large_body_is_refused_before_it_is_read(served):
    assert status(served.port, None, Content_Length=str(BODY_BYTES + 1)) == 413
    assert status(served.port, iter([b" " * (BODY_BYTES + 1)])) == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_makes_room(serve, stream):
    served = serve(chat_model(), chat_tokenizer(), parallel=1, queue=1)
    runner, scheduler = served.service.generator.runner, served.service.scheduler
    runner.step = lambda *arguments, step=runner.step: time.sleep(0.05) or step(*arguments)
    running, waiting = (sent(served.port, ENDLESS | {"stream": stream}) for _ in range(2))
    wait_until(lambda: scheduler.load() == 2)
    assert status(served.port, ENDLESS) == 429
    for connection, left in ((waiting, 1), (running, 0)):
        connection.close()
        wait_until(lambda left=left: scheduler.load() == left)
    assert status(served.port, {"prompt": "a", "max_tokens": 1}) == 200


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", " "], "not empty"),
        (["--allow-origin", "*"], "one origin"),
        (["--cache-gb", "0"], "positive"),
    ],
)
def test_the_command_refuses_before_it_listens(flags, named, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["serve", "no-such-model", *flags])
    assert named in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="it needs SIGTERM")
def test_the_command_serves_logs_no_prompt_and_ends_cleanly(tmp_path):
    pw.save(chat_model(max_position_embeddings=1 << 20), tmp_path / "tiny.gguf", tokenizer=chat_tokenizer())
    command = [sys.executable, "-m", "packweight", "serve", tmp_path / "tiny.gguf", "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            line = next(line for line in server.stdout if line.startswith(("serving", "error")))
            port = int(re.match(r"serving tiny\.gguf at http://127\.0\.0\.1:(\d+)/v1", line)[1])
            assert status(port, {"prompt": "secret words", "what": 1}) == 400
            response = sent(port, ENDLESS | {"stream": True, "max_tokens": 1_000_000}).getresponse()
            assert response.readline().startswith(b"data: {")
            server.send_signal(signal.SIGTERM)
            assert b"the server is stopping" in response.read().split(b"data: ")[-1]
            assert (server.wait(60), server.stdout.read()) == (0, "")
        finally:
            server.kill()
