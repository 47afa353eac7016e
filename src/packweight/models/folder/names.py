"""Where a folder keeps each parameter of a model: under another name, split by rows, or expert by expert."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from packweight.architectures.projections import pieces_of, projections_of
from packweight.errors import PackweightError
from packweight.models.assemble import MisfitError, build_skeleton
from packweight.models.folder.conversions import Conversion, Rules

_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_EXPERTS = re.compile(r"(.+)\.(gate_up_proj|up_proj|down_proj)(_bias)?")
# ExLlamaV2's names for GPT-2 and BigCode, as (transformers', ExLlamaV2's), applied in this order.
_GPT2_MODELS = ("gpt2", "gpt_bigcode")
_LLAMA_NAMES = (
    ("transformer.ln_f.", "model.norm."),
    ("transformer.wte.", "model.embed_tokens."),
    ("transformer.wpe.", "model.wpe."),
    ("transformer.h.", "model.layers."),
    (".attn.c_proj.", ".self_attn.o_proj."),
    (".attn.", ".self_attn."),
)


@dataclass(frozen=True)
class Pieces:
    """The stored tensors of one parameter. Each group is joined along its rows; `stacked` has one for each expert."""

    groups: list[list[str]]
    stacked: bool = False
    transposed: bool = False  # the parameter is [experts, in, out], and the tensors are [out, in]

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]


class Skeleton:
    """A model without weights, which knows its parameters and how transformers renames them in files."""

    def __init__(self, config: PretrainedConfig, model: Any = None) -> None:
        self.config = config
        try:
            self.model = model = build_skeleton(copy.deepcopy(config)) if model is None else model
        except MisfitError as error:
            raise PackweightError(f"the config of {config.name_or_path or 'the model'}: {error}; repair it") from error
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(t.shape) for name, t in model.state_dict().items()}
        self.modules: dict[str, torch.nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)  # each copy, with its source
        self.rules = Rules(model, self.shapes)

    def model_names(self, stored_names: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
        """As `Rules.read`, which does not know the names of other ecosystems."""
        names, conversions = self.rules.read(stored_names)
        for stored, name in names.items():
            if name not in self.shapes and self.config.model_type in _GPT2_MODELS:
                original = stored
                for ours, theirs in _LLAMA_NAMES:
                    original = original.replace(theirs, ours)
                names[stored] = name if original == stored else self.rules.in_model(original)
            elif name not in self.shapes:  # Unsloth wraps gpt-oss's router
                names[stored] = name.replace(".router.linear.", ".router.")
        return names, conversions

    def with_llama_names(self, stored: str) -> str:
        for ours, theirs in _LLAMA_NAMES if self.config.model_type in _GPT2_MODELS else ():
            stored = stored.replace(ours, theirs)
        return stored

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
        if self.becomes_linear_layers(name):
            return True
        down = self.shapes.get(f"{stack}.down_proj", (0, 0))
        return down[-1] != down[-2] and down[-1] == self.config.get_text_config().hidden_size

    def becomes_linear_layers(self, name: str) -> bool:
        """Whether transformers, under a quantizer, replaces this stack with a list of ordinary MLPs."""
        return type(self.module(name)).__name__ == "Llama4TextExperts"

    def split_sizes(self, rows: int, count: int) -> list[int]:
        """The rows of each of the `count` projections that a fused one is made of."""
        if count < 3:
            return [rows // count] * count
        config = self.config.get_text_config()
        queries = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size
        return [queries, (rows - queries) // 2, (rows - queries) // 2]

    def ways_to_split(self, name: str) -> list[Pieces]:
        """Every way to store a parameter as single matrices, the usual one first."""
        if not self.is_stack(name):
            return [Pieces([pieces]) for pieces in pieces_of(name)]
        stack, _, parameter = name.rpartition(".")
        projection, field = parameter.removesuffix("_bias"), "bias" if parameter.endswith("_bias") else "weight"
        experts = range(self.shapes[name][0])
        plain = next(iter(projections_of(projection)), [projection])
        single = [
            [[f"{stack}.{e}.{piece}.{field}" for piece in pieces] for e in experts]
            for pieces in (plain, [_NUMBERED[piece] for piece in plain])
        ]
        if self.becomes_linear_layers(name):
            return [Pieces(single[0], stacked=True, transposed=True)]
        if self.stack_is_transposed(name):  # as published 4-bit copies of gpt-oss have it
            return [Pieces([[f"{stack}.{projection}s.{e}.{field}"] for e in experts], True, field == "weight")]
        # The fused-MoE projects keep one stack for each projection, without "experts" in its name.
        stacks = [[f"{stack.removesuffix('.experts')}.{piece}.{field}" for piece in plain]]
        return [*(Pieces(groups, stacked=True) for groups in single), Pieces(stacks)]
