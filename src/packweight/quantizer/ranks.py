"""Shares the encoding of a checkpoint among the processes that torchrun started.

Every rank walks through the same tensors and deals them out by the same rule. The others send what they have encoded
to the first, which writes the output in the order that one process would.
"""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from packweight.errors import PackweightError

# How many encoded tensors a rank may hold while it works ahead of the writer.
_MOST_UNSENT = 8
# One tensor can take long. A rank that dies closes its connections, which ends the wait at once.
_PATIENCE = timedelta(days=1)


class _Team:
    def __init__(self, group: Any) -> None:
        self.group, self.rank = group, group.rank()
        self.loads = [0] * group.size()
        self.sender = ThreadPoolExecutor(1)
        self.unsent: deque[Future[None]] = deque()

    def send(self, result: Tensor | PackweightError) -> None:
        self.unsent.append(self.sender.submit(dist.send_object_list, [result], group=self.group, group_dst=0))
        self.flush(_MOST_UNSENT)

    def flush(self, leave: int = 0) -> None:
        try:
            while len(self.unsent) > leave:
                self.unsent.popleft().result()
        except RuntimeError as error:  # the first rank has stopped, and said why
            raise _FinishedError from error

    def receive(self, rank: int) -> Tensor:
        box: list[Any] = [None]
        try:
            dist.recv_object_list(box, group=self.group, group_src=rank)
        except RuntimeError as error:
            raise PackweightError(f"rank {rank} stopped before it had encoded this; run the command again") from error
        if isinstance(box[0], PackweightError):
            raise box[0]
        return box[0]


class _FinishedError(Exception):
    """Takes a rank that does not write past whatever follows the writing."""


_team: ContextVar[_Team | None] = ContextVar("packweight_team", default=None)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Under torchrun, the block's work is shared. Only the first rank warns, fails, or runs the block to its end."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield
        return
    started_here = not dist.is_initialized()
    if started_here:
        dist.init_process_group("gloo")
    team = _Team(dist.new_group(backend="gloo", timeout=_PATIENCE))
    token = _team.set(team)
    try:
        with _helping(team) if team.rank else contextlib.nullcontext():
            yield
    finally:
        _team.reset(token)
        team.sender.shutdown(wait=False, cancel_futures=True)
        dist.destroy_process_group(None if started_here else team.group)
        del team.group  # closes its connections, for ranks that still wait to send


@contextlib.contextmanager
def _helping(team: _Team) -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(_FinishedError):
        try:
            yield
        except (PackweightError, OSError) as error:
            # Most likely the first rank meets the same fault. If not, it finds this in place of its next tensor.
            team.send(PackweightError(f"rank {team.rank}: {error}"))
            team.flush()


def is_first() -> bool:
    team = _team.get()
    return team is None or team.rank == 0


def refuse_sharing(calibrated: bool, sized: bool) -> None:
    team = _team.get()
    if not team or len(team.loads) == 1:
        return
    if calibrated:
        raise PackweightError(
            "a calibrated run goes through the layers in order, so torchrun cannot share it; run one process with "
            "--threads, or give --imatrix or --calibration none"
        )
    if sized:
        raise PackweightError(
            "under torchrun, only the first rank knows the output's size; give --bits, and no --dry-run"
        )


def share(tensor: Tensor, encode: Callable[..., Tensor], *args: Any) -> Tensor:
    """`encode(tensor, *args)`, by the rank with the least work so far. Ranks that do not write get `tensor` back."""
    team = _team.get()
    if team is None:
        return encode(tensor, *args)
    owner = team.loads.index(min(team.loads))
    team.loads[owner] += tensor.numel()
    if team.rank == 0:
        return team.receive(owner) if owner else encode(tensor, *args)
    if team.rank == owner:
        try:
            team.send(encode(tensor, *args))
        except PackweightError as error:
            team.send(error)
    return tensor


def help_first(tensors: Iterable[Any]) -> None:
    """The sink of the ranks that do not write. It leaves the block of `together`."""
    deque(tensors, maxlen=0)
    if team := _team.get():
        team.flush()
    raise _FinishedError
