"""A packed matrix as kernels receive it: a WeightArguments at run time, and a Form that they are compiled for."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from packweight.formats.gguf.grids import GRID_NAMES, grid
from packweight.formats.layout import MAX_COLUMNS, Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.tiling import TILE_ROWS
from packweight.kernels.replay import VECTOR_BYTES
from packweight.kernels.triton.decoders import DECODERS

_FLOATS = ("f32", "f16", "bf16", "f8_e4m3")
_GRIDS = {name: name for name in GRID_NAMES} | {"iq1_m": "iq1_s"}


class WeightArguments(NamedTuple):
    """Inside a kernel, the tensors are pointers and the integers are scalars."""

    data: Any
    shared: Any
    rows: Any  # of one expert
    tiled_rows: Any
    spans: Any  # in a row
    row_bytes: Any
    header_bytes: Any
    byte_codes_at: Any  # where a header's nested scales or zero points start
    shared_words: Any  # from one expert to the next
    scale_table_at: Any  # word where the nested map or the step units start
    runs_at: Any


@dataclass(frozen=True)
class Form:
    """It holds no size of a matrix, so the layers of a model share their compiled kernels."""

    span: int
    parts: int  # spans in a block
    block_bytes: int  # 0 in a mixed row, which is one block
    scales: str
    scale_step: int
    nested_step: int
    zero_points: bool
    rounding: str
    exact: bool  # every weight is decoded to the reference's bits
    levels: int  # values of the matrix's table, if it is to be rounded
    whole_tiles: bool  # every row is in an aligned tile, so neighbouring rows load as one vector
    alignment: int
    is_compact: bool  # a thread can hold two decoded spans of four rows

    @property
    def span_bytes(self) -> float:
        """In a mixed row, the most."""
        return self.block_bytes / self.parts or self.span

    @property
    def is_bulky(self) -> bool:
        """Whether the packed bytes of a few spans alone would fill a thread's registers."""
        return self.span_bytes >= 2 * self.span


class Operand(NamedTuple):
    weight: WeightArguments
    decoder: JITFunction
    form: Form


def operand(matrix: PackedMatrix, exact: bool, scattered: bool = False) -> Operand:
    """`scattered` is for kernels that read rows in any order."""
    layout, data = matrix.layout, matrix.rows
    rows = data.shape[-2]
    tiled_rows = rows // TILE_ROWS * TILE_ROWS if layout.tiled else 0
    alignment = math.gcd(data.data_ptr(), VECTOR_BYTES)
    whole_tiles = tiled_rows == rows and alignment == VECTOR_BYTES and not scattered
    decoder, form, sizes = _describe(layout, exact, whole_tiles, alignment)
    if layout.codes in _GRIDS:
        shared = grid_words(_GRIDS[layout.codes], data.device)
    else:
        shared = data if matrix.shared is None else matrix.shared
    return Operand(WeightArguments(data, shared, rows, tiled_rows, *sizes), decoder, form)


@functools.lru_cache(maxsize=4096)
def _describe(layout: Layout, exact: bool, whole_tiles: bool, alignment: int) -> tuple[JITFunction, Form, tuple]:
    decoder, span = DECODERS[layout.codes]
    form = Form(
        span=span,
        parts=MAX_COLUMNS if layout.codes == "mixed" else layout.block.values // span,
        block_bytes=0 if layout.codes == "mixed" else layout.block.size,
        scales=layout.scales,
        scale_step=layout.scale_step or MAX_COLUMNS,
        nested_step=layout.nested_step or MAX_COLUMNS,
        zero_points=layout.zero_points,
        rounding=layout.rounding if layout.scales != "none" else "f32",
        exact=exact,
        levels=0 if exact else layout.sections.get("table", slice(0)).stop,
        whole_tiles=whole_tiles,
        alignment=4 if whole_tiles else math.gcd(4, alignment, layout.block.size),
        is_compact=not exact and (layout.codes == "q4_k" or (span == 32 and layout.codes not in _FLOATS)),
    )
    starts = {name: section.start for name, section in layout.sections.items()}
    sizes = (
        layout.stored_columns // span,
        layout.row_bytes,
        layout.header_bytes,
        4 * (1 + layout.factor_count) if layout.scales == "nested" else layout.scale_bytes * layout.zero_points,
        0 if layout.codes in _GRIDS else layout.shared_words,
        starts.get("nested_map", starts.get("step_units", 0)),
        starts.get("runs", 0),
    )
    return decoder, form, sizes


@functools.cache
def grid_words(name: str, device: torch.device) -> Tensor:
    """A grid with an unsigned byte for each value: the magnitudes, or for IQ1 the values plus one."""

    def upload() -> Tensor:
        return (grid(name) + int(name == "iq1_s")).view(torch.int32).to(device)

    # While torch.compile warms up a CUDA graph, this thread allocates from the graph's pool, where nothing may stay.
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(upload).result()
