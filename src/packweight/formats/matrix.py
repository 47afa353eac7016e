"""The unit that kernels multiply with: packed rows of one layout, or a stack of such matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.layout import Layout

_FLOAT_SECTIONS = ("table", "nested_map", "step_units")


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    layout: Layout
    rows: Tensor  # uint8 [out, row_bytes] or [experts, out, row_bytes], contiguous
    shared: Tensor | None = None  # int32 [shared_words] or [experts, shared_words], contiguous

    def __post_init__(self) -> None:
        layout, rows, shared = self.layout, self.rows, self.shared
        if rows.dtype != torch.uint8 or rows.dim() not in (2, 3) or rows.shape[-1] != layout.row_bytes:
            raise PackweightError(
                f"{layout.columns} columns of {layout.format} take rows of {layout.row_bytes} bytes, "
                f"but the data is {rows.dtype} of shape {list(rows.shape)}"
            )
        expected = (torch.int32, (*rows.shape[:-2], layout.shared_words), rows.device) if layout.shared_words else None
        found = None if shared is None else (shared.dtype, tuple(shared.shape), shared.device)
        if found != expected:
            raise PackweightError(f"the tables of this {layout.format} weight should be {expected}, not {found}")
        if not rows.is_contiguous() or (shared is not None and not shared.is_contiguous()):
            raise PackweightError(f"the bytes of a {layout.format} weight must be contiguous")

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[:-1], self.layout.columns)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + (0 if self.shared is None else self.shared.nbytes)

    def widened(self) -> "PackedMatrix":
        return PackedMatrix(self.layout.widened, self.rows, self.shared)

    def expert(self, index: int) -> "PackedMatrix":
        return PackedMatrix(self.layout, self.rows[index], None if self.shared is None else self.shared[index])

    def section(self, name: str) -> Tensor:
        assert self.shared is not None
        words = self.shared[..., self.layout.sections[name]]
        return words.view(torch.float32) if name in _FLOAT_SECTIONS else words

    def tables_stay_inside(self) -> bool:
        """Whether the order and the runs, which kernels use as addresses, fit the rows.

        A pickle may come from anywhere, so it is checked once. The C++ kernels also guard themselves at every call,
        but a GPU kernel has no way to refuse.
        """
        layout, checks = self.layout.widened, []
        if layout.ordered:
            order = self.section("order")
            checks.append(order.sort().values == torch.arange(layout.columns, device=order.device))
        if layout.codes == "mixed":
            runs = self.section("runs").long()
            code_bytes = 4 * (runs * runs.new_tensor(UINT_WIDTHS)).sum(-1)
            blocks = layout.stored_columns // layout.block.values
            checks += [runs >= 0, runs.sum(-1) == blocks, code_bytes <= layout.mixed_bytes]
        return all(check.all() for check in checks)


def map_bytes(matrix: PackedMatrix, function: Callable[[Tensor], Tensor]) -> PackedMatrix:
    shared = None if matrix.shared is None else function(matrix.shared)
    return PackedMatrix(matrix.layout, function(matrix.rows), shared)


def stack_experts(experts: Sequence[PackedMatrix]) -> PackedMatrix:
    """One stack from 2-D matrices of one layout."""
    tables = [expert.shared for expert in experts if expert.shared is not None]
    rows = torch.stack([expert.rows for expert in experts])
    return PackedMatrix(experts[0].layout, rows, torch.stack(tables) if tables else None)


def join_sections(layout: Layout, **sections: Tensor) -> Tensor | None:
    """The shared words of a matrix, from one tensor for each of `layout.sections`."""
    words = [
        sections[name].float().view(torch.int32) if name in _FLOAT_SECTIONS else sections[name].int()
        for name in layout.sections
    ]
    return torch.cat(words, dim=-1) if words else None
