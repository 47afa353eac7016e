"""`packweight serve`."""

import contextlib
import importlib.util
import ipaddress
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from packweight.cli import options
from packweight.cli.loading import Loader, describe_path
from packweight.cli.output import note
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from packweight.server.app import Service

_Key = Annotated[str | None, typer.Option(envvar="PACKWEIGHT_API_KEY", help="The key that clients must send.")]
_Names = list[str] | None


def serve(
    *,
    source: options.Source,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8000,
    api_key: _Key = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let anyone in who reaches --host.")] = False,
    allow_host: Annotated[_Names, typer.Option(help="A further name under which clients reach the server.")] = None,
    allow_origin: Annotated[_Names, typer.Option(help="A web origin that may ask, as http://localhost:3000.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's id. By default, its file's name or Hub id.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help="The most tokens of a prompt and its answer.")] = None,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="The answers that run at once.")] = 8,
    queue: Annotated[int, typer.Option(min=0, help="The answers that may wait.")] = 64,
    cache_gb: Annotated[float, typer.Option(min=0, max=1e6, help="The memory for all KV caches.")] = 4,
    loader: Loader,
) -> None:
    """Answer requests in OpenAI's protocol."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "llguidance"))):
        raise PackweightError('serving needs the extra "serve": pip install fastapi uvicorn llguidance')
    if api_key is not None and (no_api_key or not api_key.strip()):
        raise PackweightError("--api-key takes a key that is not empty, and does not go with --no-api-key")
    if not cache_gb > 0:
        raise PackweightError(f"--cache-gb is a positive number, not {cache_gb}")
    family, address = _address(host, port)
    if api_key is None and not no_api_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise PackweightError(f"other machines can reach {host}, so give --api-key, or --no-api-key to let anyone in")
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    if wrong := [origin for origin in origins if "://" not in origin or "*" in origin]:
        raise PackweightError(f"--allow-origin takes one origin, such as http://localhost:3000, not {wrong[0]!r}")
    tokenizer = loader.tokenizer(source)
    processor = loader.processor(source, tokenizer) if loader.takes_images(source) else None
    from packweight.chat.prompts import Prompter
    from packweight.server.access import Access
    from packweight.server.app import Service
    from packweight.server.running import run

    # The prompter's process comes first, so that it inherits no socket.
    with Prompter(tokenizer, processor) as prompter, _listener(family, address) as listener, loader.running():
        model = loader.model(source, may_embed=True)
        note(f"loaded in {loader.seconds:.1f} s; {describe_path(model)}")
        path = Path(source).expanduser()
        service = Service(name or (path.absolute().name if path.exists() else source), parallel + queue)
        with contextlib.ExitStack() as stack:
            details = _equip(service, stack, model, prompter, context, parallel, int(cache_gb * 1e9))
            shown = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
            ready = f"serving {service.name} at http://{shown}:{listener.getsockname()[1]}/v1 ({details})"
            run(service, Access(address[0], api_key, allow_host or (), origins), listener, lambda: note(ready))


def _equip(
    service: "Service",
    stack: contextlib.ExitStack,
    model: Any,
    prompter: Any,
    context: int | None,
    parallel: int,
    cache_bytes: int,
) -> str:
    """Returns a few words on how it serves."""
    from packweight.server.embeddings import Embeddings
    from packweight.server.generation import Generator
    from packweight.server.scheduler import Scheduler

    if hasattr(model, "embed"):
        service.embedder = Embeddings(model, prompter.tokenizer, context)
        return f"embeddings of up to {service.embedder.context} tokens"
    generator = service.generator = Generator(model, prompter, context, cache_bytes)
    service.scheduler = Scheduler(generator.runner, parallel, cache_bytes)
    stack.callback(service.scheduler.stop)
    return f"context {generator.context}, {generator.runner.path}"


def _address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise PackweightError(f"--host takes an address of this machine, not {host!r}: {error}") from error
    family, *_, address = min(found)  # IPv4 first
    return family, address


def _listener(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        raise PackweightError(f"cannot listen there: {error.strerror}; change --port or --host") from error
