"""Random packed matrices in every layout that the kernels serve, for benchmarks, self-checks and tests."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats import planar
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS, UINT_WIDTHS
from packweight.formats.bnb import nested_table
from packweight.formats.decode import STORED_FLOATS
from packweight.formats.gguf import decode_blocks
from packweight.formats.layout import Layout, ceil_div
from packweight.formats.matrix import PackedMatrix, join_sections, stack_experts

_HIGGS: dict[str, Any] = {"scales": "f16", "scale_step": 64, "rounding": "f16", "rotation": 128}
_ASYMMETRIC: dict[str, Any] = {"scales": "f16", "scale_step": 128, "zero_points": True}

KINDS: dict[str, dict[str, Any]] = {
    **{name: {"codes": name} for name in GGUF_BLOCKS | FLOAT_BLOCKS},
    **{f"{name}_scaled": {"codes": name, "scales": "f32"} for name in ("nvfp4", "f8_e4m3")},
    "nf4": {"codes": "table4", "scales": "nested", "scale_step": 64, "nested_step": 256, "rounding": "bf16"},
    "fp4": {"codes": "table4", "scales": "f32", "scale_step": 32},
    "int4": {"codes": "uint4", "scales": "f16"},
    "int8": {"codes": "uint8", "scales": "bf16"},
    "nvfp4_divided": {"codes": "nvfp4", "scales": "divisor"},
    "fp8": {"codes": "f8_e4m3", "scales": "bf16"},
    "fp8_block": {"codes": "f8_e4m3", "scales": "f32", "scale_step": 128},
    "w4a16": {"codes": "uint4", "scales": "bf16", "scale_step": 128},
    "w4a16_step16": {"codes": "uint4", "scales": "f32", "scale_step": 16, "zero_points": True},
    "awq": {"codes": "uint4", **_ASYMMETRIC},
    **{f"gptq_{bits}bit": {"codes": f"uint{bits}", **_ASYMMETRIC} for bits in (2, 3, 8)},
    "gptq_act_order": {"codes": "uint4", **_ASYMMETRIC, "ordered": True},
    **{f"higgs{bits}_p1": {"codes": f"table{bits}", **_HIGGS} for bits in (2, 3, 4)},
    **{f"higgs{bits}_p2": {"codes": f"pair{bits}", **_HIGGS} for bits in (2, 3, 4)},
    # Bits 6 and 7 of a code negate its first and second value, which lets the CPU search a quarter of the table.
    "higgs4_mirrored": {"codes": "pair4", **_HIGGS},
    "exl2": {"codes": "mixed", "scales": "squared", "scale_step": 32, "rounding": "f16", "ordered": True},
    "exl2_step16": {"codes": "mixed", "scales": "squared", "scale_step": 16, "rounding": "f16", "ordered": True},
}

_POOL_BLOCKS = 1024


def random_matrix(kind: str, shape: tuple[int, ...], seed: int = 0) -> PackedMatrix:
    """An untiled CPU matrix [out, in] or [experts, out, in] of one of KINDS, with values of about 1 or less."""
    generator = torch.Generator().manual_seed(seed)
    columns = shape[-1]
    # Room for 6 bits on average, which any runs of _random_runs fit.
    mixed_bytes = 24 * ceil_div(columns, 32) + 8 if KINDS[kind]["codes"] == "mixed" else 0
    layout = Layout(kind, columns=columns, mixed_bytes=mixed_bytes, **KINDS[kind])
    if len(shape) == 2:
        return _random_matrix(layout, shape[0], generator)
    return stack_experts([_random_matrix(layout, shape[1], generator) for _ in range(shape[0])])


def _random_bytes(rows: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(256, (rows, count), dtype=torch.uint8, generator=generator)


def _random_matrix(layout: Layout, rows: int, generator: torch.Generator) -> PackedMatrix:
    if layout.codes in GGUF_BLOCKS:
        pool = _ordinary_blocks(layout.codes)
        picks = torch.randint(len(pool), (rows, layout.stored_columns // layout.block.values), generator=generator)
        codes = pool[picks].flatten(1)
    elif layout.codes in FLOAT_BLOCKS:
        values = torch.randn(rows, layout.columns, generator=generator) / 4
        padded = F.pad(values, (0, layout.stored_columns - layout.columns))
        codes = padded.to(STORED_FLOATS[layout.codes]).view(torch.uint8)
    else:
        codes = _random_bytes(rows, layout.row_bytes - layout.header_bytes, generator)
    if layout.scales == "none":
        return PackedMatrix(layout, codes)
    data = planar.join_rows(layout, _random_header(layout, rows, generator), codes)
    sections = {name: _random_section(layout, name, generator) for name in layout.sections}
    return PackedMatrix(layout, data, join_sections(layout, **sections))


@functools.cache
def _ordinary_blocks(name: str) -> Tensor:
    """Random blocks reach codes that encoders rarely write. These are the ones whose scales came out ordinary."""
    blocks = _random_bytes(4 * _POOL_BLOCKS, GGUF_BLOCKS[name].size, torch.Generator().manual_seed(0))
    peaks = decode_blocks(name, blocks).abs().amax(dim=1)
    return blocks[(peaks > 1 / 16) & (peaks < 4)]


def _random_header(layout: Layout, rows: int, generator: torch.Generator) -> list[Tensor]:
    if layout.scales == "squared":
        return [_random_bytes(rows, layout.header_bytes, generator)]
    if layout.scales == "nested":
        floats = torch.rand(rows, 1 + layout.factor_count, generator=generator) / 2
        return [floats, _random_bytes(rows, layout.scale_count, generator)]
    peak = 2 ** (int(layout.codes[-1]) - 1) if layout.codes.startswith("uint") else 1
    scales = (0.5 + torch.rand(rows, layout.scale_count, generator=generator)) / peak
    zero_points = _random_bytes(rows, layout.scale_count, generator) & 2 * peak - 1 if layout.zero_points else None
    return planar.header_fields(layout, scales.to(planar.FLOAT_TYPES.get(layout.scales, torch.float32)), zero_points)


def _random_section(layout: Layout, name: str, generator: torch.Generator) -> Tensor:
    size = layout.sections[name].stop - layout.sections[name].start
    if name == "order":
        return torch.randperm(size, generator=generator)
    if name == "runs":
        return _random_runs(layout.stored_columns // 32, generator)
    if name == "step_units":
        return ((1 + torch.rand(size, generator=generator)) / 2**15).half()
    if name == "step_notes":
        return torch.zeros(size)
    if name == "nested_map":
        return nested_table()
    table = 2 * torch.rand(size, generator=generator) - 1
    if layout.format == "higgs4_mirrored":
        signs = torch.tensor([[1, 1], [-1, 1], [1, -1], [-1, -1]])
        return (table[: size // 4].abs().view(-1, 2) * signs[:, None]).flatten()
    return table


def _random_runs(blocks: int, generator: torch.Generator) -> Tensor:
    """Mostly 4 bits, as in real files, with some of every width where the row is long enough."""
    runs = torch.zeros(len(UINT_WIDTHS), dtype=torch.int32)
    if blocks >= len(UINT_WIDTHS):
        runs += torch.randint(1, max(blocks // 24, 1) + 1, runs.shape, generator=generator)
    runs[UINT_WIDTHS.index(4)] += blocks - int(runs.sum())
    return runs
