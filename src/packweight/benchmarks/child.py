"""An object that lives in a process of its own, so that its threads, memory and crashes stay out of ours."""

import contextlib
import importlib.util
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from packweight.benchmarks.timing import settle
from packweight.errors import PackweightError

Call = Callable[..., Any]
WITHOUT_PEER = "; pass --alone to measure without it"


def has_llama_cpp() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def _serve(pipe: Connection, factory: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes, and the parent ends this one
    target = None
    reply: tuple[Any, str | None]  # the result, or what went wrong
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                target = target or factory()
                reply = getattr(target, method)(*arguments), None
            except Exception as error:
                reply = None, str(error) or repr(error)
            settle()
            pipe.send(reply)


@contextlib.contextmanager
def in_child(factory: Callable[[], object], name: str = "llama.cpp", advice: str = WITHOUT_PEER) -> Iterator[Call]:
    """Yields `call(method, *arguments)` for `factory()`. When a call returns, the child's threads are idle."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(far_end, factory), daemon=True)
    process.start()
    far_end.close()

    def call(method: str, *arguments: Any) -> Any:
        try:
            pipe.send((method, arguments))
            result, failure = pipe.recv()
        except (EOFError, ConnectionError):
            process.join()
            result, failure = None, f"its process ended with status {process.exitcode}"
        if failure is not None:
            raise PackweightError(f"{name} failed: {failure}{advice}")
        return result

    try:
        yield call
    finally:
        process.kill()
        process.join()
        pipe.close()
