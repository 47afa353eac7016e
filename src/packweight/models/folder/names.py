"""Where a folder keeps each parameter of a model: under another name, split by rows, or expert by expert."""

import copy
import re
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D

from packweight.errors import PackweightError
from packweight.models.configs import explain_failure, model_class

# The projections that a fused one is made of. EXL2 stores them apart, as every ecosystem does for single experts.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "c_attn": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_EXPERTS = re.compile(r"(.+)\.(gate_up_proj|up_proj|down_proj)(_bias)?")
# ExLlamaV2's names for GPT-2 and BigCode, as (transformers', ExLlamaV2's), applied in this order.
_EXL2_MODELS = ("gpt2", "gpt_bigcode")
_EXL2_NAMES = (
    ("transformer.ln_f.", "model.norm."),
    ("transformer.wte.", "model.embed_tokens."),
    ("transformer.wpe.", "model.wpe."),
    ("transformer.h.", "model.layers."),
    (".attn.c_proj.", ".self_attn.o_proj."),
    (".attn.", ".self_attn."),
)


@dataclass(frozen=True)
class Spelling:
    """The stored tensors of one parameter. Each group is joined along its rows; `stacked` has one for each expert."""

    groups: list[list[str]]
    stacked: bool = False
    transposed: bool = False  # the parameter is [experts, in, out], and the tensors are [out, in]

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]


class Skeleton:
    """A model without weights, which knows its parameters and how transformers renames them in files."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.config = config
        try:
            with torch.device("meta"):
                model = model_class(config)(copy.deepcopy(config))
        except Exception as error:  # a model may reject a size with any type of exception
            raise PackweightError(
                f"the config of {config.name_or_path or 'the model'} does not give a {config.model_type} model "
                f"({explain_failure(config, error)}); repair it"
            ) from error
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(t.shape) for name, t in model.state_dict().items()}
        self.modules: dict[str, torch.nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)  # each copy, with its source
        self._base = model.base_model_prefix + "."
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._legacy = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        self._reversed = [each.reverse_transform() for each in reversed(self._renamings)]
        patterns = " ".join(pattern for each in transforms for pattern in each.source_patterns)
        self._numbered = ".*.w1." in patterns
        self.splits_experts = "experts.*." in patterns

    def model_name(self, stored: str) -> str:
        """A stored name with the renamings undone. It may be a piece of a parameter."""
        if stored in self.shapes:
            return stored
        if self.config.model_type in _EXL2_MODELS:
            for ours, theirs in _EXL2_NAMES:
                stored = stored.replace(theirs, ours)
        for renaming in self._legacy:
            stored = renaming.rename_source_key(stored)[0]
        if stored.partition(".")[0] in self.modules:
            return stored
        # The checkpoint of a base model for one with a head, or the reverse.
        return self._base + stored if self._base[:-1] in self.modules else stored.removeprefix(self._base)

    def stored_name(self, name: str, exl2: bool) -> str:
        for renaming in self._reversed:
            name = renaming.rename_source_key(name)[0]
        if exl2 and self.config.model_type in _EXL2_MODELS:
            for ours, theirs in _EXL2_NAMES:
                name = name.replace(ours, theirs)
        return name

    def module(self, name: str) -> torch.nn.Module | None:
        return self.modules.get(name.rpartition(".")[0])

    def is_conv1d(self, name: str) -> bool:
        """Its dense weight is [in, out] in the model and in files, but a packed one is [out, in] in files."""
        return name.endswith(".weight") and isinstance(self.module(name), Conv1D)

    def is_stack(self, name: str) -> bool:
        match = _EXPERTS.fullmatch(name)
        return match is not None and len(self.shapes.get(name, ())) == (2 if match[3] else 3)

    def stack_is_transposed(self, name: str) -> bool:
        stack = name.rpartition(".")[0]
        if (declared := getattr(self.modules[stack], "is_transposed", None)) is not None:
            return bool(declared)
        down = self.shapes.get(f"{stack}.down_proj", (0, 0))
        return down[-1] != down[-2] and down[-1] == self.config.get_text_config().hidden_size

    def split_sizes(self, rows: int, count: int) -> list[int]:
        """The rows of each of the `count` projections that a fused one is made of."""
        if count < 3:
            return [rows // count] * count
        config = self.config.get_text_config()
        queries = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size
        return [queries, (rows - queries) // 2, (rows - queries) // 2]

    def split_spelling(self, name: str) -> Spelling | None:
        """The usual way to store a parameter as single matrices, if it is not one."""
        return next(iter(self.spellings(name)), None)

    def spellings(self, name: str) -> list[Spelling]:
        """Every way to store a parameter in pieces, the usual one first."""
        if not self.is_stack(name):
            *parents, layer, field = ["", *name.split(".")]
            fused = _FUSED.get(layer)
            return [Spelling([[".".join([*parents[1:], piece, field]) for piece in fused]])] if fused else []
        stack, _, parameter = name.rpartition(".")
        projection, field = parameter.removesuffix("_bias"), "bias" if parameter.endswith("_bias") else "weight"
        experts = range(self.shapes[name][0])
        if self.stack_is_transposed(name):  # as published 4-bit copies of gpt-oss have it
            return [Spelling([[f"{stack}.{projection}s.{e}.{field}"] for e in experts], True, field == "weight")]
        plain = _FUSED.get(projection, (projection,))
        numbered = tuple(_NUMBERED[piece] for piece in plain)
        return [
            *(
                Spelling([[f"{stack}.{e}.{piece}.{field}" for piece in pieces] for e in experts], stacked=True)
                for pieces in ((numbered, plain) if self._numbered else (plain, numbered))
            ),
            # The fused-MoE projects keep one stack for each projection, without "experts" in its name.
            Spelling([[f"{stack.removesuffix('.experts')}.{piece}.{field}" for piece in plain]]),
        ]
