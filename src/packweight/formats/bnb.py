"""bitsandbytes' nf4 and fp4: a table of 16 values, and one scale for each block of the flattened weight.

Its blocks ignore rows, while a planar row depends on no other. So a scale is repeated for each step of a row that
its block covers, and likewise the factors of nested scales. Saving finds the blocks again.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import nibbles, planar
from packweight.formats.format import Format, Options, Shape, in_scale_type
from packweight.formats.layout import NESTED_MAP_SIZE, Layout, ceil_div
from packweight.formats.matrix import PackedMatrix, join_sections

_BLOCK_SIZE = 64
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
TABLES = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)),
}
BLOCK_SIZES = tuple(2**power for power in range(5, 13))
NESTED_BLOCK_SIZE = 256
_NESTED_DECADES = 7
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Nesting:
    """The scale of block k is `table[absmax[k]] * factors[k // blocksize] + offset`."""

    table: Tensor
    factors: Tensor
    offset: Tensor
    blocksize: int = NESTED_BLOCK_SIZE


@dataclass(frozen=True)
class Stored:
    """A weight as bitsandbytes holds it."""

    format: str
    shape: tuple[int, ...]
    dtype: torch.dtype  # each decoded value is rounded to it
    blocksize: int
    data: Tensor  # uint8 [ceil(values / 2)]
    absmax: Tensor  # one for each block: float32, or uint8 under a nesting
    nesting: Nesting | None = None
    storage: str = "uint8"  # the dtype that labels `data` in a file


def code_table(name: str, device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor(TABLES[name], dtype=torch.float32, device=device)


def from_stored(stored: Stored) -> PackedMatrix:
    *leading, columns = _matrix_shape(stored.shape)
    nesting, blocksize, rows = stored.nesting, stored.blocksize, math.prod(leading)
    run = blocksize * nesting.blocksize if nesting else 0
    origin = {"blocksize": blocksize, "storage": stored.storage} | ({"nested": nesting.blocksize} if nesting else {})
    layout = Layout(
        stored.format,
        "table4",
        columns,
        scales="nested" if nesting else "f32",
        scale_step=math.gcd(columns, blocksize),
        nested_step=math.gcd(columns, run) if nesting else 0,
        rounding=planar.FLOAT_NAMES[stored.dtype],
        origin=json.dumps(origin),
    )
    header = [_spread(stored.absmax, blocksize // layout.scale_step, rows * layout.scale_count)]
    sections = {"table": code_table(stored.format, stored.data.device)}
    if nesting:
        factors = _spread(nesting.factors, run // layout.nested_step, rows * layout.factor_count)
        header = [nesting.offset.reshape(1).repeat(rows), factors, *header]
        sections["nested_map"] = nesting.table
    missing = rows * columns // 2 - len(stored.data)
    data = nibbles.to_planar((F.pad(stored.data, (0, missing)) if missing else stored.data).view(*leading, -1))
    shared = join_sections(layout, **{name: words.expand(*leading[:-1], -1) for name, words in sections.items()})
    return PackedMatrix(layout, planar.join_rows(layout, header, data), shared)


def to_stored(parts: Sequence[PackedMatrix], shape: Sequence[int], keep_nesting: bool = True) -> Stored:
    """Untiled matrices, joined along their rows, as one weight with exactly their values.

    Rows that were cut or joined since quantizing may no longer line up with blocks, or share one nesting.
    They get smaller blocks, or plain float32 scales.
    """
    first, count = parts[0].layout, math.prod(shape)
    kinds = sorted({f"{part.layout.format} from {part.layout.rounding}" for part in parts})
    if len(kinds) > 1:
        raise PackweightError(f"one bitsandbytes weight cannot join {' and '.join(kinds)}; quantize its rows alike")
    step, origin = min(part.layout.scale_step for part in parts), first.origin_fields()

    def by_step(fields: list[Tensor]) -> Tensor:
        """From evenly spaced values in each row of each part, one for each `step` values of the flat weight."""
        widened = [field.repeat_interleave(first.columns // step // field.shape[-1], dim=-1) for field in fields]
        return torch.cat(widened, dim=-2).flatten()[: ceil_div(count, step)]

    scales = by_step([_decoded_scales(part) for part in parts])
    blocksize = origin.get("blocksize", step)
    while (absmax := _collapse(scales, blocksize // step)) is None:
        blocksize //= 2
    nesting = None
    if keep_nesting and all(part.layout.scales == "nested" for part in parts):
        offsets, factors, codes = (by_step(list(field)) for field in zip(*map(_nested_fields, parts), strict=True))
        tables = torch.cat([part.section("nested_map").reshape(-1, NESTED_MAP_SIZE) for part in parts])
        run = origin.get("nested", NESTED_BLOCK_SIZE)
        block_codes, run_factors = _collapse(codes, blocksize // step), _collapse(factors, run * blocksize // step)
        one_nesting = (offsets == offsets[0]).all() and (tables == tables[0]).all()
        if one_nesting and block_codes is not None and run_factors is not None:
            absmax, nesting = block_codes, Nesting(tables[0].clone(), run_factors, offsets[0], run)
    data = torch.cat([nibbles.from_planar(part.rows[..., part.layout.header_bytes :]) for part in parts], dim=-2)
    data = data.flatten()[: ceil_div(count, 2)]
    storage = origin.get("storage", "uint8")
    if len(data) % getattr(torch, storage).itemsize:
        storage = "uint8"
    dtype = planar.FLOAT_TYPES[first.rounding]
    return Stored(first.format, tuple(shape), dtype, blocksize, data, absmax, nesting, storage)


def stack(experts: Sequence[PackedMatrix], shape: Sequence[int]) -> PackedMatrix | None:
    """One matrix, with plain scales, from untiled experts of `shape` whose scales are arranged differently.

    None where their tables or roundings differ too, or where an expert ends inside a planar block.
    """
    count = math.prod(shape)
    if count % planar.BLOCK_CODES or len({(each.layout.format, each.layout.rounding) for each in experts}) > 1:
        return None
    plain = [to_stored([expert], shape, keep_nesting=False) for expert in experts]
    blocksize = math.gcd(count, *(each.blocksize for each in plain))
    absmax = torch.cat([_spread(each.absmax, each.blocksize // blocksize, count // blocksize) for each in plain])
    data = torch.cat([each.data for each in plain])
    return from_stored(Stored(plain[0].format, (len(plain), *shape), plain[0].dtype, blocksize, data, absmax))


def encode(weight: Tensor, name: str, *, blocksize: int = _BLOCK_SIZE, nested: bool | None = None) -> PackedMatrix:
    """`nested` also quantizes the scales, to 8 bits. It is on for nf4 and off for fp4 unless given."""
    if type(blocksize) is not int or blocksize not in BLOCK_SIZES:
        raise PackweightError(f"the blocksize of {name} is a power of two from 32 to 4096, not {blocksize!r}")
    if nested not in (None, True, False):
        raise PackweightError(f"the option `nested` of {name} is True or False, not {nested!r}")
    flat = weight.reshape(-1)
    blocks = ceil_div(len(flat), blocksize)
    data = flat.new_empty(blocks, blocksize // 2, dtype=torch.uint8)
    absmax = flat.new_empty(blocks, dtype=torch.float32)
    for piece in nibbles.pieces(blocks, blocksize, flat.device):
        absmax[piece], unit = _normalize(flat[piece.start * blocksize : piece.stop * blocksize], blocksize)
        data[piece] = _nearest_pairs(unit, name)
    nesting = None
    if nested or (nested is None and name == "nf4"):
        table, offset = nested_table().to(flat.device), absmax.double().mean().float()
        factors, unit = _normalize(absmax - offset, NESTED_BLOCK_SIZE)
        absmax = torch.bucketize(unit, (table[1:] + table[:-1]) / 2, out_int32=True).flatten()[:blocks].byte()
        nesting = Nesting(table, factors, offset)
    dtype = weight.dtype if weight.dtype in planar.FLOAT_NAMES else torch.float32
    data = data.flatten()[: ceil_div(len(flat), 2)]
    return from_stored(Stored(name, tuple(weight.shape), dtype, blocksize, data, absmax, nesting))


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Rows that are not whole planar blocks give way to a matrix of another shape with the same flat values."""
    count = math.prod(shape)
    if len(shape) not in (2, 3):
        shape = (shape[0], count // shape[0])
    if shape[-1] % planar.BLOCK_CODES == 0:
        return shape
    columns = max(size for size in BLOCK_SIZES if size == BLOCK_SIZES[0] or 16 * size <= count)
    return ceil_div(count, columns), columns


def _spread(values: Tensor, times: int, count: int) -> Tensor:
    """`count` values: each of these `times` over, and then the last one again."""
    if times == 1 and len(values) == count:
        return values
    return values[(torch.arange(count, device=values.device) // times).clamp_(max=len(values) - 1)]


def _collapse(values: Tensor, times: int) -> Tensor | None:
    """The inverse of _spread, if there is one."""
    firsts = values[::times].clone(memory_format=torch.contiguous_format)
    same = torch.equal(_spread(firsts, times, len(values)).view(torch.uint8), values.view(torch.uint8))
    return firsts if same else None


def _decoded_scales(matrix: PackedMatrix) -> Tensor:
    if matrix.rows.dim() == 2:
        return planar.decode_scales(matrix)
    return torch.stack([planar.decode_scales(matrix.expert(index)) for index in range(len(matrix.rows))])


def _nested_fields(matrix: PackedMatrix) -> tuple[Tensor, Tensor, Tensor]:
    floats = planar.header_field(matrix, 0, 1 + matrix.layout.factor_count, torch.float32)
    codes = planar.header_field(matrix, 4 * floats.shape[-1], matrix.layout.scale_count, torch.uint8)
    return floats[..., :1], floats[..., 1:], codes


def _normalize(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The largest magnitude in each run of `size` values, and the runs divided by it."""
    runs = F.pad(values.float(), (0, -len(values) % size)).view(-1, size)
    largest = runs.abs().amax(-1)
    return largest, runs.mul_(largest.clamp(min=_TINY).reciprocal()[:, None])


def _nearest_pairs(unit: Tensor, name: str) -> Tensor:
    """The stored bytes for values in [-1, 1]. Fifteen vectorized comparisons beat one binary search."""
    levels, codes = code_table(name).sort(stable=True)
    ranks, above = torch.zeros_like(unit), torch.empty_like(unit)
    for midpoint in ((levels[1:] + levels[:-1]) / 2).tolist():
        ranks += torch.gt(unit, midpoint, out=above)
    pairs = torch.add(ranks[:, 1::2], ranks[:, ::2], alpha=16).int()
    if name == "nf4":  # its codes are their ranks
        return pairs
    return (16 * codes[:, None] + codes).flatten().to(unit.device, torch.uint8)[pairs]


def nested_table() -> Tensor:
    """0, 1, and both signs of the midpoints of 2^e equal parts of (0.1, 1) * 10^(e-6), in float32 arithmetic."""
    magnitudes = []
    for decade in range(_NESTED_DECADES):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        magnitudes.append(10 ** (decade + 1 - _NESTED_DECADES) * ((edges[1:] + edges[:-1]) / 2))
    positive = torch.cat(magnitudes)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])


class BitsandbytesFormat(Format):
    encoder = encode

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        layout, origin = old.layout, old.layout.origin_fields()
        options = {"blocksize": origin.get("blocksize", layout.scale_step), "nested": layout.scales == "nested"}
        new = self.encode(in_scale_type(weight, layout.rounding), **options)
        storage = {"storage": origin["storage"]} if "storage" in origin else {}
        return replace(new, layout=replace(new.layout, origin=json.dumps(new.layout.origin_fields() | storage)))

    def nbytes(self, shape: Shape, options: Options) -> int:
        count, scale_bytes = math.prod(shape), 1 if options.get("nested", self.name == "nf4") else 4
        return ceil_div(count, 2) + scale_bytes * ceil_div(count, options.get("blocksize", _BLOCK_SIZE))
