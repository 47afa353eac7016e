"""Integer layers: bit strings along the inputs in `weight_packed`, or a byte for each code in `weight`."""

import struct
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from packweight.checkpoints.folder.base import StoredLayer
from packweight.checkpoints.folder.compressed_tensors.config import Kind
from packweight.checkpoints.folder.scales import FLOATS, Block, as_grid, find_block, grid, matrix_shape, read_scales
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div, step_of_groups

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.formats.matrix import PackedMatrix


class Packing(NamedTuple):
    bits: int
    is_padded: bool = False  # no code crosses from one word into the next, as in releases up to 0.17

    def words(self, count: int) -> int:
        return ceil_div(count, 32 // self.bits) if self.is_padded else ceil_div(count * self.bits, 32)

    def unpack(self, words: "Tensor", count: int) -> "Tensor":
        import torch

        from packweight.formats import bit_strings

        index, in_word = torch.arange(count, device=words.device), 32 // self.bits
        starts = index // in_word * 32 + index % in_word * self.bits if self.is_padded else index * self.bits
        return bit_strings.unpack(words, self.bits, starts)


class Form(NamedTuple):
    shape: tuple[int, ...]
    packing: Packing
    block: Block

    @property
    def format(self) -> str:
        return f"w{self.packing.bits}a16"


def find_form(layer: StoredLayer, kinds: Collection[Kind]) -> Form:
    """Checks the fields against the config's kinds of integers."""
    if "weight_packed" in layer.fields:
        shape, packing = _find_packing(layer, {kind.bits for kind in kinds})
        kinds = [kind for kind in kinds if kind.bits == packing.bits]
    else:
        shape, packing = matrix_shape(layer.field("weight", ["i8"]).shape), Packing(max(kind.bits for kind in kinds))
    block = find_block(shape, layer.field("weight_scale", FLOATS).shape, [kind.block for kind in kinds])
    step_of_groups(block[1], shape[-1], smallest=16)
    *stack, rows, groups = grid(shape, block)
    if "weight_zero_point" in layer.fields or not any(kind.symmetric for kind in kinds):
        if layer.field("weight_zero_point", ["i32", "i8"]).dtype == "i8":
            find_block(shape, layer.fields["weight_zero_point"].shape, [block])
        else:
            layer.field("weight_zero_point", None, [*stack, packing.words(rows), groups])
    if "weight_g_idx" in layer.fields or (groups > 1 and all(kind.is_ordered for kind in kinds)):
        layer.field("weight_g_idx", ["i32", "i64"], [*stack, shape[-1]])
    return Form(shape, packing, block)


def _find_packing(layer: StoredLayer, widths: set[int]) -> tuple[tuple[int, ...], Packing]:
    *outer, words = matrix_shape(layer.field("weight_packed", ["i32"]).shape)
    stated = layer.field("weight_shape", ["i64", "i32"], [len(outer) + 1])
    shape = matrix_shape(struct.unpack(f"<{len(outer) + 1}{'q' if stated.dtype == 'i64' else 'i'}", stated.raw()))
    packings = {Packing(bits, is_padded and 32 % bits > 0) for bits in widths for is_padded in (False, True)}
    found = [packing for packing in packings if (*shape[:-1], packing.words(shape[-1])) == (*outer, words)]
    if len(found) != 1:
        raise PackweightError(
            f"its weight_packed of shape {[*outer, words]} is {'more than one' if found else 'no'} packing of "
            f"{list(shape)} codes of the config's bits; the checkpoint may be damaged"
        )
    return shape, found[0]


def read_matrix(layer: StoredLayer, form: Form) -> "PackedMatrix":
    from packweight.formats.integer.groups import Groups, in_group_order, to_matrix, unify
    from packweight.formats.matrix import stack_experts

    (*stack, outputs, columns), bits, (height, size) = form.shape, form.packing.bits, form.block
    fields = {name: field.read() for name, field in layer.fields.items()}
    fields["weight_scale"] = as_grid(read_scales(layer.fields["weight_scale"]), form.shape, form.block)
    if "weight_zero_point" in fields and layer.fields["weight_zero_point"].dtype == "i8":
        fields["weight_zero_point"] = as_grid(fields["weight_zero_point"], form.shape, form.block)
    fields.pop("weight_shape", None)

    def for_rows(values: "Tensor") -> "Tensor":
        return values.repeat_interleave(height, dim=0)[:outputs]

    def one(fields: dict[str, "Tensor"]) -> "PackedMatrix":
        scales, zero_points = fields["weight_scale"], fields.get("weight_zero_point")
        if zero_points is not None:
            is_packed = zero_points.itemsize == 4
            zero_points = form.packing.unpack(zero_points, len(scales)) if is_packed else _unsigned(zero_points, bits)
            zero_points = None if (zero_points == 2 ** (bits - 1)).all() else for_rows(zero_points)
        groups = Groups(bits, columns, size, _words(fields, form), for_rows(scales), zero_points)
        # -1 throughout means that no order was ever set.
        if "weight_g_idx" in fields and (fields["weight_g_idx"] != -1).any():
            groups = in_group_order(groups, fields["weight_g_idx"])
        return to_matrix(form.format, groups)

    if not stack:
        return one(fields)
    experts = [one({name: values[index] for name, values in fields.items()}) for index in range(stack[0])]
    return stack_experts(experts if len({expert.layout for expert in experts}) == 1 else unify(experts))


def _words(fields: dict[str, "Tensor"], form: Form) -> "Tensor":
    from packweight.formats import bit_strings
    from packweight.formats.integer.groups import words_of_bytes

    packing = form.packing
    if "weight_packed" in fields:
        words = fields["weight_packed"].T
        return bit_strings.pack(packing.unpack(words, form.shape[-1]), packing.bits) if packing.is_padded else words
    if packing.bits == 8:
        return words_of_bytes(fields["weight"])
    return bit_strings.pack(_unsigned(fields["weight"], packing.bits).T.contiguous(), packing.bits)


def _unsigned(codes: "Tensor", bits: int) -> "Tensor":
    unsigned = codes.byte() + 2 ** (bits - 1)
    if int(unsigned.max()) >= 2**bits:
        raise PackweightError(f"its codes do not fit the config's {bits} bits; the checkpoint is damaged")
    return unsigned


def stored_fields(matrix: "PackedMatrix") -> dict[str, "Tensor"]:
    """By their suffixes, of an untiled matrix or stack without an order."""
    import torch

    from packweight.formats import bit_strings
    from packweight.formats.integer.groups import from_matrix

    if matrix.rows.dim() == 3:
        experts = [stored_fields(matrix.expert(index)) for index in range(len(matrix.rows))]
        fields = {suffix: torch.stack([expert[suffix] for expert in experts]) for suffix in experts[0]}
    else:
        groups = from_matrix(matrix)
        fields = {"_packed": groups.words.T.contiguous(), "_scale": groups.scales}
        if groups.zero_points is not None:
            fields["_zero_point"] = bit_strings.pack(groups.zero_points, groups.bits)
    return fields | {"_shape": torch.tensor(matrix.shape)}
