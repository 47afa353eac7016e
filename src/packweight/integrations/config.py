"""The `quantization_config` of transformers' and diffusers' own `from_pretrained`."""

import enum
from collections.abc import Sequence
from typing import Any, Unpack

from transformers.utils.quantization_config import QuantizationConfigMixin

from packweight.checkpoints.folder import own
from packweight.errors import PackweightError
from packweight.formats.options import FormatOptions


class Method(enum.StrEnum):
    PACKWEIGHT = own.METHOD


class PackweightConfig(QuantizationConfigMixin):
    """Quantizes a model while transformers or diffusers loads it, one tensor at a time and without calibration.

    Args:
        format: A format or a mix, such as "q4_k_m" or "nf4". A folder that is packed already needs none.
        bits: The average size of a weight, for "gguf", "higgs" and "exl2".
        skip: Patterns of the parameters that stay dense, as for `quantize_model`.
        options: The format's own, such as `blocksize`.

    Example:
        >>> config = pw.PackweightConfig("q4_k_m")
        >>> model = AutoModelForCausalLM.from_pretrained("./model", quantization_config=config)
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        bits: float | None = None,
        skip: str | Sequence[str] | None = (),
        **options: Unpack[FormatOptions],
    ) -> None:
        self.quant_method, self.format, self.bits, self.options = Method.PACKWEIGHT, format, bits, dict(options)
        self.skip = [skip] if isinstance(skip, str) else () if skip is None else skip
        if not isinstance(self.skip, Sequence) or not all(isinstance(pattern, str) for pattern in self.skip):
            raise PackweightError(f"a config is saved as JSON, so its skip takes strings, not {skip!r:.80}")
        if format is not None or bits is not None or options:
            from packweight.quantizer.recipes import parse_recipe  # transformers may still be importing

            parse_recipe(format or "", bits).format.check_options(options)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A folder's tensors describe themselves, so the keys that its layout adds are passed over."""
        known = {key: config_dict[key] for key in ("format", "bits", "skip") if key in config_dict}
        config = cls(**known, **config_dict.get("options", {})) if config_dict.get("format") else cls()
        return (config, kwargs) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackweightConfig) and vars(self) == vars(other)
