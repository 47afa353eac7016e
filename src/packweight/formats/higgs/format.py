"""HIGGS as a family of formats."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from packweight.formats.format import Choice, Format, Options, Shape, in_scale_type, layout_bytes
from packweight.formats.higgs.encode import common_rotation, encode, layout_for
from packweight.formats.higgs.matrix import unify
from packweight.formats.higgs.settings import Settings
from packweight.formats.matrix import PackedMatrix


class HiggsFormat(Format):
    encoder = encode
    budget = "higgs"
    mixes_are_ours = True
    scales_rows = True

    def __init__(self, bits: int) -> None:
        super().__init__(f"higgs{bits}")
        self.public = bits != 8

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        layout = old.layout
        sizes = {"p": Settings.of(layout).p, "group_size": layout.scale_step, "hadamard_size": layout.rotation}
        return self.encode(in_scale_type(weight, layout.scales), **sizes)

    def unify(self, experts: Sequence[PackedMatrix]) -> list[PackedMatrix] | None:
        return unify(experts)

    def nbytes(self, shape: Shape, options: Options) -> int:
        sizes = {key: value for key, value in options.items() if key != "calibration"}
        return layout_bytes(layout_for(self.name, shape[-1], "f16", **sizes), shape)

    def model_options(self, shapes: Mapping[str, Shape]) -> dict[str, Options]:
        return {name: {"hadamard_size": size} for name, size in common_rotation(self.name, shapes).items()}

    def candidates(self, shape: Shape, options: Options) -> list[Choice]:
        return [Choice(format, options) for format in HIGGS_FORMATS]


HIGGS_FORMATS = [HiggsFormat(bits) for bits in (2, 3, 4, 8)]
