"""Seeded damage, and what must hold whatever the damage. PACKWEIGHT_FUZZ=N makes every run N times as long."""

import copy
import math
import os
import random
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.nn.functional as F

import packweight as pw

resource = pytest.importorskip("resource")

_HANG_SECONDS = 60  # of CPU time, for a case that takes milliseconds
_HUGE_BYTES = 512 << 20

INTEGERS = [0, 1, -1, 2, 3, 7, 16, 31, 32, 33, 64, 255, 4096, 10**6, 10**8, 2**31 - 1, -(2**31), 2**32, 2**63 - 1]
WILD = [
    *INTEGERS,
    0.5,
    -1.0,
    1e7,
    1e30,
    math.nan,
    math.inf,
    True,
    False,
    "",
    "x",
    "9" * 40,
    [1, 2],
    [0.5],
    ["x"],
    [[1]],
]
WILD_JSON = [*WILD, None, [], {}, {"x": 1}, 10**30]


def fuzz(rounds, case):
    """Calls case(random generator), which either works or raises a PackweightError. Both must happen."""
    refused, faults = 0, {}
    seeds = range(rounds * int(os.environ.get("PACKWEIGHT_FUZZ", "1")))
    for seed in seeds:
        torch.manual_seed(seed)
        try:
            with _bounded():
                case(random.Random(seed))
        except Exception as error:
            if isinstance(error, pw.PackweightError) and not _exhausted(error):
                refused += 1
            else:
                place = traceback.extract_tb(error.__traceback__)[-1]
                faults.setdefault((place.filename, place.lineno), f"seed {seed}: {error!r:.300} in {place}")
    assert not faults, "\n".join(faults.values())
    assert 0 < refused < len(seeds)


def _exhausted(error):
    """Whether a refusal came only because time or memory ran out."""
    if error is None:
        return False
    ran_out = isinstance(error, MemoryError | TimeoutError) or "DefaultCPUAllocator" in str(error)
    return ran_out or _exhausted(error.__context__)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def _bounded():
    def stop(*_):
        raise TimeoutError("it hangs")

    peak, handler = peak_bytes(), signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        assert peak_bytes() - peak < _HUGE_BYTES, "it makes a huge allocation"


def damage_bytes(rng, data, start=0, stop=None):
    data, stop = bytearray(data), stop or len(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, width = rng.randrange(start, stop), rng.choice([1, 1, 2, 4, 8])
        number = rng.choice([*INTEGERS, data[at] + 1, data[at] - 1, data[at] * 2, rng.getrandbits(64)])
        data[at : at + width] = (number % 256**width).to_bytes(width, "little")
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def damage_json(rng, value):
    """A copy with one value, at any depth, changed or gone."""
    if not isinstance(value, dict | list) or not value:
        near = [value + 1, value - 1, value * 2, value // 2] * 4 if type(value) is int else []
        return rng.choice(WILD_JSON + near)
    value = copy.copy(value)
    key, chance = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), rng.random()
    if chance < 0.1:
        del value[key]
    else:
        value[key] = rng.choice(WILD_JSON) if chance < 0.2 else damage_json(rng, value[key])
    return value


def damage_tensor(rng, tensor):
    flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
    if rng.random() < 0.5 and tensor.numel():
        data = damage_bytes(rng, flat.view(torch.uint8).numpy().tobytes()).ljust(flat.nbytes, b"\0")[: flat.nbytes]
        return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape)
    rows = torch.atleast_1d(tensor)
    dtype = rng.choice(
        [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.bool]
    )
    shapes = [
        flat,
        flat[:0],
        flat[:1].reshape(() if len(flat) else 0),
        tensor[None],
        rows[1:],
        rows[..., 1:],
        rows[..., ::2],
    ]
    others = [
        rows.transpose(0, -1),
        torch.cat([rows, rows]),
        tensor[torch.arange(len(tensor) - 1, -1, -1)] if tensor.dim() else tensor,
        tensor.to(dtype),
        torch.zeros_like(tensor),
    ]
    return rng.choice(shapes + others).contiguous().clone()


def use_weight(weight):
    """Takes a weight that was accepted through every kernel. None of them may refuse it."""
    if not isinstance(weight, pw.PackedTensor):
        return
    try:
        assert weight.dequantize().shape == weight.shape
        for each in (weight, weight.tiled()) if weight.dim() == 2 and weight.numel() else ():
            rows, columns = each.shape
            for tokens in (1, 5):
                F.linear(torch.ones(tokens, columns, dtype=each.dtype), each)
            torch.ones(2, rows, dtype=each.dtype) @ each
            F.embedding(torch.tensor([0, rows - 1]), each)
    except pw.PackweightError as error:
        raise AssertionError(f"a weight was accepted and then refused: {error}") from error


def use_model(model):
    """A config may be nonsense that only transformers' own modules notice, so here any exception is an answer."""
    ids = torch.tensor([[1, 2, 3, 4, 5, 6]])
    with suppress(RuntimeError, ValueError, TypeError, IndexError, ArithmeticError):
        model(ids[:, :1], past_key_values=model(ids, use_cache=True).past_key_values)
