"""What llama.cpp's converter does to a tensor's values, and how to undo it. Packed weights stay packed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from packweight import kernels
from packweight.architectures.sizes import head_size
from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS, PLANAR_BLOCKS
from packweight.formats.matrix import PackedMatrix
from packweight.tensor import PackedTensor


@dataclass(frozen=True)
class Transform:
    """Two functions of a tensor and the model's config: from the file's form to the model's, and back."""

    read: Callable[[Tensor, Any], Tensor]
    write: Callable[[Tensor, Any], Tensor]
    moves: Literal["rows", "columns", "axes"] | None = None  # what it changes of the matrix that a LoRA adapts


def _reorder(order: Callable[[int, Any], Tensor], dim: int = 0) -> Transform:
    """`order(size, config)[i]` is the place in the model of the file's row, or column, `i`."""
    return Transform(
        read=lambda tensor, config: _take(tensor, dim, order(tensor.shape[dim], config).argsort()),
        write=lambda tensor, config: _take(tensor, dim, order(tensor.shape[dim], config)),
        moves="columns" if dim == -1 else "rows",
    )


def _take(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    if _is_identity(index):
        return tensor
    if dim == -1 and isinstance(tensor, PackedTensor):
        return PackedTensor([_take_columns(part, index) for part in tensor.parts], tensor.shape, tensor.dtype)
    return tensor.index_select(dim, index.to(tensor.device))


def _is_identity(index: Tensor) -> bool:
    return torch.equal(index, torch.arange(len(index)))


def _take_columns(matrix: PackedMatrix, index: Tensor) -> PackedMatrix:
    """Moves whole blocks where it can. Where a block would be cut, the kernels reorder their input instead."""
    matrix = kernels.arrange(matrix, tiled=False)
    layout, rows = replace(matrix.layout, ordered=False), matrix.rows
    if layout.codes in PLANAR_BLOCKS:
        raise PackweightError(f"{layout.format} is not a GGUF type")
    order = index.argsort()
    if matrix.layout.ordered:
        order = order[matrix.section("order").cpu()]
    source = torch.cat([order.argsort(), torch.arange(layout.columns, layout.stored_columns)])
    width = 1 if layout.codes in FLOAT_BLOCKS else layout.block.values
    blocks = source[::width] // width
    if not torch.equal(source, (blocks[:, None] * width + torch.arange(width)).flatten()):
        return PackedMatrix(replace(layout, ordered=True), rows, order.to(rows.device, torch.int32))
    header, codes = rows[:, : layout.header_bytes], rows[:, layout.header_bytes :].unflatten(1, (len(blocks), -1))
    return PackedMatrix(layout, torch.cat([header, codes[:, blocks].flatten(1)], dim=1))


def _rotary_pairs(size: int, heads: int) -> Tensor:
    """transformers rotates the two halves of a head against each other; the file has the pairs side by side."""
    return torch.arange(size).view(heads, 2, -1).transpose(1, 2).flatten()


def _rotary_halves(size: int, config: Any) -> Tensor:
    """The reverse, for GLM: llama.cpp's M-RoPE rotates halves only, so a file with sections has the pairs apart."""
    rope, places = config.rope_parameters, torch.arange(size).view(-1, head_size(config))
    rotated = int(places.shape[1] * rope.get("partial_rotary_factor", 1)) if rope.get("mrope_section") else 0
    return torch.cat([places[:, :rotated:2], places[:, 1:rotated:2], places[:, rotated:]], dim=1).flatten()


def _cover_vocabulary(table: Tensor, config: Any) -> Tensor:
    """llama.cpp wants a row for every token. Gemma 3n gives the first to those past its table's end."""
    if len(table) >= config.vocab_size:
        return table if len(table) == config.vocab_size else table[: config.vocab_size]
    tokens = torch.arange(config.vocab_size)
    return _take(table, 0, torch.where(tokens < len(table), tokens, 0))


def _value_heads(size: int, config: Any, start: int = 0) -> Tensor:
    """The model groups value heads by their key head; the file cycles through the key heads."""
    key_heads = config.linear_num_key_heads
    places = torch.arange(size)
    values = places[start:].view(key_heads, config.linear_num_value_heads // key_heads, -1)
    return torch.cat([places[:start], values.transpose(0, 1).flatten()])


def _value_heads_after_keys(size: int, config: Any) -> Tensor:
    return _value_heads(size, config, start=2 * config.linear_num_key_heads * config.linear_key_head_dim)


def _delta_net_inputs(size: int, config: Any) -> Tensor:
    """The model has queries, keys, values and gates for one key head after another; the file has each kind together."""
    keys = config.linear_key_head_dim
    places = torch.arange(size).view(config.linear_num_key_heads, -1)
    values = places.shape[1] // 2 - keys
    return torch.cat([kind.flatten() for kind in places.split([keys, keys, values, values], dim=1)])


def scale_rows(factors: Callable[[Any], Tensor]) -> Transform:
    """The file's rows are the model's times `factors(config)`."""
    return Transform(
        read=lambda tensor, config: _scaled(tensor, 1 / factors(config)),
        write=lambda tensor, config: _scaled(tensor, factors(config)),
        moves="rows",
    )


def _scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    if bool((factors == 1).all()):
        return tensor
    if isinstance(tensor, PackedTensor):
        if tensor.format not in FLOAT_BLOCKS:
            raise PackweightError(
                "a GGUF file holds this model's multipliers in its weights, and quantized ones cannot take them up; "
                "use `packweight quantize` on the source model, which applies them first"
            )
        tensor = tensor.dequantize(torch.float32)
    return tensor.float() * factors.to(tensor.device, torch.float32).view(-1, *[1] * (tensor.dim() - 1))


def row_for_each(groups: str) -> Transform:
    """The file holds a vector as a matrix, with as many rows as the config's attribute `groups` says."""
    return Transform(
        read=lambda tensor, _: _dense(tensor).flatten(),
        write=lambda tensor, config: tensor.reshape(getattr(config, groups), -1),
    )


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize(torch.float32) if isinstance(tensor, PackedTensor) else tensor


QUERY_PAIRS = _reorder(lambda size, config: _rotary_pairs(size, config.num_attention_heads))
KEY_PAIRS = _reorder(lambda size, config: _rotary_pairs(size, config.num_key_value_heads))
MROPE_HALVES = _reorder(_rotary_halves)
VALUE_HEAD_ROWS = _reorder(_value_heads)
VALUE_HEAD_COLUMNS = _reorder(_value_heads, dim=-1)
VALUE_HEADS_AFTER_KEYS = _reorder(_value_heads_after_keys)
DELTA_NET_INPUTS = _reorder(_delta_net_inputs)
ALTERNATE_GATE_AND_UP = _reorder(lambda size, _: torch.arange(size).view(-1, 2).t().flatten(), dim=1)

TRANSPOSE = Transform(lambda tensor, _: tensor.transpose(-1, -2), lambda tensor, _: tensor.transpose(-1, -2))
# For a stack whose module does not say that it is transposed, so that peft takes its inputs for outputs.
UNDECLARED_TRANSPOSE = replace(TRANSPOSE, moves="axes")
PLUS_ONE = Transform(lambda tensor, _: tensor.float() - 1, lambda tensor, _: tensor.float() + 1)
NEGATIVE_EXP = Transform(lambda tensor, _: (-tensor.float()).log(), lambda tensor, _: -tensor.float().exp())
SQUEEZE_KERNEL = Transform(lambda tensor, _: tensor.unsqueeze(1), lambda tensor, _: tensor.squeeze(1))
WHOLE_VOCABULARY = Transform(lambda tensor, _: tensor, _cover_vocabulary)
ONE_COLUMN = Transform(lambda tensor, _: tensor.flatten(), lambda tensor, _: tensor.reshape(-1, 1))
ONE_ROW = Transform(lambda tensor, _: tensor.reshape(1, -1), lambda tensor, _: tensor)
