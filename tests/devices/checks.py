"""What the checks on two ranks share."""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch.distributed as dist
from tiny_models import tiny_model

import packweight as pw

CHECKS = {}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_attention_heads": 4}


def check(*cases):
    def register(function):
        for case in cases or [()]:
            case = case if isinstance(case, tuple) else (case,)
            CHECKS["-".join([function.__name__, *map(str, case)])] = partial(function, *case)
        return function

    return register


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def local_bytes(weight):
    return weight.to_local().nbytes


def saved(name, make):
    """The path of a model that rank 0 makes and saves."""
    path = Path(sys.argv[1]) / name
    if dist.get_rank() == 0 and not path.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pw.save(make(), path, extended=True)
    dist.barrier()
    return path


def saved_model(model_type, format, options=None, **sizes):
    name = "-".join([model_type, format, *map(str, sizes.values())]) + ".gguf" * format.startswith("q")
    return saved(name, lambda: pw.quantize_model(tiny_model(model_type, **sizes), format, **options or {}))
