"""FP8, NVFP4 and MXFP4 layers, which several schemes store alike under names of their own."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from packweight.checkpoints.folder.base import StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.checkpoints.folder.scales import (
    EXPONENTS,
    FLOATS,
    Block,
    as_grid,
    find_block,
    grid,
    matrix_shape,
    read_scales,
)
from packweight.errors import PackweightError
from packweight.formats.layout import step_of_groups

if TYPE_CHECKING:
    from packweight.tensor import PackedTensor


def layer_of(name: str, suffixes: Mapping[str, Iterable[str]], stored: Mapping[str, StoredTensor]) -> StoredLayer:
    """Each field is the first tensor that has the weight's name with one of its suffixes, as stacks of experts do."""
    keys = {field: [name + suffix for suffix in each if name + suffix in stored] for field, each in suffixes.items()}
    return StoredLayer(name, {field: stored[found[0]] for field, found in keys.items() if found})


def float8_block(layer: StoredLayer, blocks: Iterable[Block]) -> Block:
    """Checks the fields `weight` and `weight_scale`."""
    shape = matrix_shape(layer.field("weight", ["f8_e4m3"]).shape)
    block = find_block(shape, layer.field("weight_scale", FLOATS + EXPONENTS).shape, blocks)
    step_of_groups(block[1], shape[-1], smallest=32)
    return block


def read_float8(layer: StoredLayer, block: Block) -> "PackedTensor":
    from packweight.formats.float8 import from_stored
    from packweight.tensor import PackedTensor

    codes, scales = layer.fields["weight"].read(), read_scales(layer.fields["weight_scale"])
    return PackedTensor([from_stored("fp8", codes, as_grid(scales, codes.shape, block), block)], dtype=scales.dtype)


def float4_shape(layer: StoredLayer, codes: str, overall: str | None) -> tuple[int, ...]:
    """Checks the field `codes` and `weight_scale`. NVFP4 has an `overall` scale, and MXFP4 none."""
    *outer, size = matrix_shape(layer.field(codes, ["u8"]).shape)
    shape = (*outer, 2 * size)
    layer.field("weight_scale", ["f8_e4m3"] if overall else EXPONENTS, grid(shape, (1, 16 if overall else 32)))
    if overall and math.prod(found := layer.field(overall, ["f32"]).shape) not in (1, math.prod(outer[:-1])):
        raise PackweightError(f"its {overall} should be one number, not of shape {list(found)}")
    return shape


def read_float4(layer: StoredLayer, codes: str, overall: str | None, divides: bool = False) -> "PackedTensor":
    from packweight.formats import float4
    from packweight.tensor import PackedTensor

    data, scales = layer.fields[codes].read(), layer.fields["weight_scale"].read()
    if overall is None:
        return PackedTensor([float4.from_mxfp4(data, scales)])
    factors = read_scales(layer.fields[overall]).flatten().expand(math.prod(data.shape[:-2]))
    return PackedTensor([float4.from_nvfp4(data, scales, factors, divides)])
