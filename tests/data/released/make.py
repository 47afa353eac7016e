"""Wrote the files beside it, under packweight 0.1.0. They are never made again: a later release adds its own."""

from pathlib import Path

import torch

import packweight as pw
from packweight.formats.higgs.encode import encode as encode_higgs
from packweight.formats.synthetic import random_matrix
from packweight.tensor.parts import arrange
from packweight.tensor.shares import share_of

HERE = Path(__file__).parent
torch.manual_seed(0)


def quantized(format, shape=(17, 64), dtype=torch.float16, **options):
    return pw.quantize(torch.randn(shape).to(dtype), format, **options)


def untiled(weight):
    return weight.with_parts([arrange(part, tiled=False) for part in weight.parts])


def row_sums(weight):
    """A weighted sum of each row: small to store, and changed by any value that changes or moves."""
    dense = weight.dequantize(torch.float32).double()
    return dense @ torch.arange(dense.shape[-1], dtype=torch.float64).cos()


families = {
    "q4_0": quantized("q4_0"),
    "q6_k": quantized("q6_k", (17, 256)),
    "iq2_xs": quantized("iq2_xs", (17, 256)),
    "bf16": quantized("bf16", (17, 20)),
    "scaled_nvfp4": pw.PackedTensor([random_matrix("nvfp4_scaled", (17, 64))]).tiled(),
    "nf4": quantized("nf4", dtype=torch.bfloat16),
    "fp4": quantized("fp4", dtype=torch.float32),
    "int4": quantized("int4"),
    "int8": quantized("int8", (17, 30)),
    "higgs3": quantized("higgs3", (17, 100)),
    "higgs4_p1": quantized("higgs4", p=1),
    "exl2": quantized("exl2", (17, 128), recipe=[(6, 0.25, 32), (3, 0.5, 32), (2, 0.25, 16)]),
}
pickled = {
    **{f"{name}.tiled": weight for name, weight in families.items()},
    **{f"{name}.untiled": untiled(weight) for name, weight in families.items()},
    "joined": torch.cat([families["q4_0"], families["int4"]]),
    "transposed": families["q4_0"].t(),
    "parameter": torch.nn.Parameter(families["int8"]),
    "experts": quantized("exl2", (2, 17, 64), bits=8.0),
    "convolution": quantized("nf4", (6, 5, 3, 3)),
    "share": share_of(quantized("q4_0", (17, 544)), 1, 1, 2),
}
torch.save(pickled, HERE / "tensors.pt")

extended = {
    "odd.weight": families["higgs3"],
    "line.weight": families["higgs4_p1"],
    "bytes.weight": pw.PackedTensor([encode_higgs(torch.randn(5, 64).half(), "higgs8")], dtype=torch.float16),
    "experts.gate_up_proj": quantized("higgs2", (2, 5, 64), torch.bfloat16),
}
pw.save(extended, HERE / "higgs_extension", extended=True)

facts = {name: (w.format, tuple(w.shape), w.dtype, row_sums(w)) for name, w in (pickled | extended).items()}
torch.save(facts, HERE / "expected.pt")
