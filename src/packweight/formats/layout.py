"""How one row of a packed matrix is laid out. Every format, on every device, is described by a Layout.

    row    = | header: the row's scales and zero points | block | block | ... |
    shared = | table | nested map | step units | runs | order | step notes |      32-bit words that all rows share

A row depends on no other row, so slicing, joining, stacking and sharding are the same for every format.
"""

import functools
import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

from packweight.errors import PackweightError
from packweight.formats.blocks import BLOCKS, PLANAR_BLOCKS, UINT_WIDTHS, Block

SCALE_BITS = {"none": 0, "f32": 32, "f16": 16, "bf16": 16, "nested": 8, "squared": 4, "divisor": 32}
NESTED_MAP_SIZE = 256
MAX_COLUMNS = 1 << 24
MAX_ROTATION = 1 << 15
_PLANAR_SCALES = ("f32", "f16", "bf16", "nested", "squared")
_FURTHER_SCALES = {"nvfp4": ("none", "f32", "divisor"), "f8_e4m3": ("none", "f32", "f16", "bf16")}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def step_of_groups(size: int, columns: int, smallest: int) -> int:
    """The `scale_step` for groups of any size. Where that is no power of two, each scale serves several steps."""
    if size >= columns:
        return 0
    if size % smallest:
        raise PackweightError(f"groups of {size} inputs are not supported, only multiples of {smallest} or whole rows")
    return size & -size


def _is_step(value: int, smallest: int) -> bool:
    return value == 0 or (smallest <= value <= MAX_COLUMNS and value.bit_count() == 1)


@dataclass(frozen=True)
class Layout:
    """The static description of a packed matrix: everything but its bytes and its number of rows.

    The header holds one scale for each `scale_step` stored columns (0: one for the row), padded to whole words:

    - `none`: no header. GGUF blocks carry their own scales.
    - `f32`, `f16`, `bf16`: the scales themselves. Beside `nvfp4`, one `f32` multiplies the row.
    - `divisor`: beside `nvfp4`, one float32 that divides the scale of each block.
    - `nested`: a float32 offset, a float32 factor for each `nested_step` columns, then a byte `c` for each scale,
      which is `nested_map[c] * factor + offset`.
    - `squared`: a nibble `s` for each scale, lowest first. The scale is `(s + 1)^2 * unit`, rounded to float16,
      where `unit` is that step's entry among the shared step units.

    With `zero_points`, a byte for each scale follows, again padded to whole words. It is the code that means zero.
    """

    format: str  # the name that users know
    codes: str  # a key of BLOCKS, which selects the decoder
    columns: int  # inputs, without padding
    scales: str = "none"
    scale_step: int = 0
    nested_step: int = 0
    rounding: str = "f32"  # the format rounds each `code * scale` to this type
    rotation: int = 0  # the padded input is multiplied by Hadamard blocks H / sqrt(rotation)
    ordered: bool = False  # stored column j multiplies input `order[j]`
    spare_columns: int = 0  # `ordered` only: the order goes on to this many further inputs, which are zeros
    mixed_bytes: int = 0  # `mixed` only: the room for codes in a row; the runs may need less
    tiled: bool = False  # see tiling.py
    origin: str = "{}"  # JSON with what only the format's writer needs
    zero_points: bool = False  # `uint` with float scales only

    def __post_init__(self) -> None:
        is_uint = self.codes.startswith("uint")
        scales = _PLANAR_SCALES if self.codes in PLANAR_BLOCKS else _FURTHER_SCALES.get(self.codes, ("none",))
        rules = {
            "codes": self.codes in BLOCKS,
            "columns": 0 < self.columns <= MAX_COLUMNS,
            "scales": self.scales in scales
            and not (self.codes == "nvfp4" and self.scales != "none" and self.scale_step),
            "scale_step": _is_step(self.scale_step, 16 if is_uint or self.codes == "mixed" else 32),
            "zero_points": not self.zero_points or (is_uint and self.scales in ("f32", "f16", "bf16")),
            "nested_step": _is_step(self.nested_step, max(self.scale_step, 32)),
            "rounding": self.rounding in ("f32", "f16", "bf16"),
            "rotation": _is_step(self.rotation, 32) and self.rotation <= MAX_ROTATION,
            "spare_columns": 0 <= self.spare_columns <= MAX_COLUMNS * self.ordered,
            "mixed_bytes": self.mixed_bytes % 4 == 0
            and (self.mixed_bytes > 0 if self.codes == "mixed" else self.mixed_bytes == 0),
        }
        for field, holds in rules.items():
            if not holds:
                raise PackweightError(f"a {self.format} weight cannot have {field}={getattr(self, field)!r}")

    @property
    def block(self) -> Block:
        return BLOCKS[self.codes]

    @cached_property
    def stored_columns(self) -> int:
        multiple = max(self.block.values, self.rotation)
        return ceil_div(self.columns + self.spare_columns, multiple) * multiple

    @cached_property
    def widened(self) -> "Layout":
        """The same bytes with the spare columns as real ones, which is how kernels see them."""
        return replace(self, columns=self.columns + self.spare_columns, spare_columns=0)

    @property
    def scale_count(self) -> int:
        return ceil_div(self.stored_columns, self.scale_step) if self.scale_step else 1

    @property
    def factor_count(self) -> int:
        return ceil_div(self.stored_columns, self.nested_step) if self.nested_step else 1

    @cached_property
    def scale_bytes(self) -> int:
        nested_words = 1 + self.factor_count if self.scales == "nested" else 0
        return 4 * (nested_words + ceil_div(self.scale_count * SCALE_BITS[self.scales], 32))

    @cached_property
    def header_bytes(self) -> int:
        return self.scale_bytes + 4 * ceil_div(self.scale_count, 4) * self.zero_points

    @cached_property
    def row_bytes(self) -> int:
        return self.header_bytes + (self.mixed_bytes or self.stored_columns // self.block.values * self.block.size)

    @cached_property
    def sections(self) -> dict[str, slice]:
        """Where each part of the shared words lies. Parts that the layout does not use are left out.

        `table`, `nested_map` and `step_units` are float32. `runs` counts the blocks of each of UINT_WIDTHS.
        `step_notes` is one word for each scale, for the format's writer; kernels ignore it.
        """
        family, bits = self.codes[:-1], self.codes[-1]
        sizes = {
            "table": 2 ** int(bits) if family == "table" else 2 * 4 ** int(bits) if family == "pair" else 0,
            "nested_map": NESTED_MAP_SIZE * (self.scales == "nested"),
            "step_units": self.scale_count * (self.scales == "squared"),
            "runs": len(UINT_WIDTHS) * (self.codes == "mixed"),
            "order": (self.columns + self.spare_columns) * self.ordered,
            "step_notes": self.scale_count * (self.scales == "squared"),
        }
        sections, start = {}, 0
        for name, size in sizes.items():
            if size:
                sections[name] = slice(start, start + size)
                start += size
        return sections

    @cached_property
    def shared_words(self) -> int:
        return max((section.stop for section in self.sections.values()), default=0)

    @cached_property
    def text(self) -> str:
        """The form in which a layout passes through registered operators and pickles."""
        return json.dumps(asdict(self), separators=(",", ":"))

    def origin_fields(self) -> dict[str, Any]:
        return json.loads(self.origin)


@functools.lru_cache(maxsize=4096)
def parse_layout(text: str) -> Layout:
    try:
        values = json.loads(text)
        for field in fields(Layout):  # 64.0 and True compare like sizes, but are none
            if field.name in values and type(values[field.name]) is not field.type:
                raise TypeError(f"its {field.name} is {values[field.name]!r:.80}")
        return Layout(**values)
    except (TypeError, ValueError, RecursionError) as error:
        raise PackweightError(f"not the description of a packed weight: {error}") from error
