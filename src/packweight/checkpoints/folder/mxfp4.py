"""gpt-oss's own MXFP4: a stack of experts `W` is `W_blocks` and `W_scales`, [out, in] where the model has [in, out]."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.checkpoints.folder.scales import EXPONENTS, matrix_shape
from packweight.checkpoints.folder.small_floats import layer_of

if TYPE_CHECKING:
    from torch import Tensor

_SUFFIXES = {"blocks": ("_blocks",), "scales": ("_scales",)}


class Mxfp4(Scheme):
    name, title, methods, needs_config = "mxfp4", "MXFP4", ("mxfp4",), True
    strays = re.compile(r".*(_scales|weight_scale)")

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        return layer_of(key.removesuffix("_blocks"), _SUFFIXES, stored) if key.endswith("_blocks") else None

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        experts, outputs, blocks = matrix_shape(layer.field("blocks", ["u8"], [None, None, None, 16]).shape[:3])
        layer.field("scales", EXPONENTS, [experts, outputs, blocks])
        return self.name, (experts, 32 * blocks, outputs)

    def read(self, layer: StoredLayer) -> "Tensor":
        from packweight.formats.float4 import from_mxfp4
        from packweight.tensor import PackedTensor

        matrix = from_mxfp4(layer.fields["blocks"].read().flatten(2), layer.fields["scales"].read())
        return PackedTensor([matrix], self.describe(layer)[1], transposed=True)
