"""GPTQ's layers: codes and zero points as bit strings, scales, and the group of each input, all transposed."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.scales import FLOATS, find_block, matrix_shape, read_scales
from packweight.checkpoints.folder.settings import choice, size_setting, unsupported
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div, step_of_groups

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.tensor import PackedTensor

_WIDTHS = (2, 3, 4, 8)
_CONVENTIONS = ("gptq", "gptq_v2")  # the first stores each zero point less one


class Gptq(Scheme):
    name, title, methods, needs_config = "gptq", "GPTQ", ("gptq",), True
    marker, fields = "qweight", ("qweight", "qzeros", "scales", "g_idx")
    strays = re.compile(r"(.*\.)?(qzeros|scales|g_idx)")
    is_out_by_in = adds_zero_biases = True

    def check_settings(self) -> None:
        settings = self.settings
        for key, variant in (("is_marlin_format", "Marlin's packing"), ("rotation", "a rotation")):
            if settings.get(key):
                raise unsupported(variant)
        keys = [key for key in ("checkpoint_format", "format") if settings.get(key) is not None]
        conventions = {choice(settings, key, _CONVENTIONS) for key in keys}
        if len(conventions) > 1:
            raise PackweightError("its config's checkpoint_format and format disagree; repair it")
        self._less_one = conventions != {"gptq_v2"}
        choice(settings, "pack_dtype", ("int32",), "int32")
        # Shapes tell which of these a layer has, so no pattern from a config is ever run.
        dynamic = settings.get("dynamic") or {}
        if not isinstance(dynamic, Mapping):
            raise PackweightError(f"its config cannot have dynamic={dynamic!r:.80}; repair it")
        variants = [settings, *({**settings, **each} for each in dynamic.values() if isinstance(each, Mapping))]
        self._kinds = {
            (choice(each, "bits", _WIDTHS), size_setting("group_size", each.get("group_size", -1))) for each in variants
        }

    def _sizes(self, layer: StoredLayer) -> tuple[int, int, int, int]:
        """The bits, the outputs, the inputs and the size of a group."""
        words, outputs = matrix_shape(layer.field("qweight", ["i32"], [None, None]).shape)
        groups, _ = layer.field("scales", FLOATS, [None, outputs]).shape
        _, zero_words = layer.field("qzeros", ["i32"], [groups, None]).shape
        widths = {
            bits for bits, _ in self._kinds if ceil_div(outputs * bits, 32) == zero_words and not 32 * words % bits
        }
        if len(widths) != 1:
            raise PackweightError(
                f"its qweight {[words, outputs]} and qzeros {[groups, zero_words]} do not fit the config's bits; "
                "the checkpoint is damaged"
            )
        (bits,) = widths
        columns = 32 * words // bits
        blocks = [(1, size) for width, size in self._kinds if width == bits]
        _, size = find_block((outputs, columns), (outputs, groups), blocks)
        step_of_groups(size, columns, smallest=16)
        if "g_idx" in layer.fields or (self.settings.get("desc_act") and groups > 1):
            layer.field("g_idx", ["i32", "i64"], [columns])
        return bits, outputs, columns, size

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        return self.name, self._sizes(layer)[1:3]

    def read(self, layer: StoredLayer) -> "PackedTensor":
        from packweight.formats.integer.groups import Groups, in_group_order, to_matrix
        from packweight.tensor import PackedTensor

        bits, outputs, columns, size = self._sizes(layer)
        scales, zero_points = read_scales(layer.fields["scales"]).T, self._zero_points(layer, bits, outputs)
        groups = Groups(bits, columns, size, layer.fields["qweight"].read(), scales, zero_points)
        if "g_idx" in layer.fields:
            groups = in_group_order(groups, layer.fields["g_idx"].read())
        return PackedTensor([to_matrix(self.name, groups)], dtype=scales.dtype)

    def _zero_points(self, layer: StoredLayer, bits: int, outputs: int) -> "Tensor | None":
        """None where they are all in the middle."""
        from packweight.formats.bit_strings import unpack_all

        words, middle = layer.fields["qzeros"].read().T, 2 ** (bits - 1)
        # The two tools differ where a zero point is 0: GPTQModel borrows from the next field, and AutoGPTQ wraps.
        if self._less_one and bits != 3 and _is_by_gptqmodel(self.settings):
            points = unpack_all(words + (2**32 - 1) // (2**bits - 1), bits, outputs)
        else:
            points = unpack_all(words, bits, outputs) + self._less_one & 2**bits - 1
        low, high = map(int, points.aminmax())
        if self.settings.get("sym") and low == high == (middle + 1 if self._less_one else middle - 1):
            raise PackweightError(
                f"it is symmetric, but its zero points are {low}, not {middle}; the config's checkpoint_format should "
                f"be {_CONVENTIONS[self._less_one]}"
            )
        return None if low == high == middle else points


def _is_by_gptqmodel(settings: Mapping[str, Any]) -> bool:
    meta = settings.get("meta")
    return isinstance(meta, Mapping) and "gptqmodel" in str(meta.get("quantizer"))
