import contextlib
import socket
import threading
from types import SimpleNamespace

import openai
import pytest
from tiny_chat import chat_model, chat_tokenizer

from packweight.chat.prompts import Prompter
from packweight.server.access import Access
from packweight.server.app import Service
from packweight.server.embeddings import Embeddings
from packweight.server.generation import Generator
from packweight.server.running import Server
from packweight.server.scheduler import Scheduler


@contextlib.contextmanager
def _serving(model, tokenizer, processor=None, parallel=4, queue=8, cache_bytes=1 << 30, **access):
    with contextlib.ExitStack() as stack:
        prompter, service = stack.enter_context(Prompter(tokenizer, processor)), Service("tiny", parallel + queue)
        if hasattr(model, "embed"):
            service.embedder = Embeddings(model, tokenizer, None)
        else:
            service.generator = Generator(model, prompter, None, cache_bytes)
            service.scheduler = Scheduler(service.generator.runner, parallel, cache_bytes)
            stack.callback(service.scheduler.stop)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server, port = Server(service, Access("127.0.0.1", **access)), listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{port}/v1"
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=url, api_key=access.get("key", "none"), max_retries=0, http_client=http)
        stack.callback(client.close)
        yield SimpleNamespace(client=client, port=port, service=service, model=model, tokenizer=tokenizer)


@pytest.fixture
def serve():
    """Starts real servers on loopback."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(_serving(*arguments, **options))


@pytest.fixture(scope="module")
def served():
    with _serving(chat_model(), chat_tokenizer()) as served:
        yield served


@pytest.fixture
def script(served, monkeypatch):
    """Has the model prefer a given reply, for as long as nothing forbids it."""
    runner, step = served.service.generator.runner, served.service.generator.runner.step

    def script(text):
        tokens = iter(served.tokenizer.encode(text, add_special_tokens=False))
        monkeypatch.setattr(served.service.scheduler, "_next_tokens", whole_prompts)

        def scripted(*arguments):
            logits = step(*arguments)
            logits[:, next(tokens, served.tokenizer.eos_token_id)] += 100
            return logits

        monkeypatch.setattr(runner, "step", scripted)

    def whole_prompts():
        slots = served.service.scheduler._running.items()
        return {job: len(slot.tokens) - slot.state.length for job, slot in slots}

    return script
