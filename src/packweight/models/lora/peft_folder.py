"""A LoRA that peft saved. peft itself fits it to a model on the meta device, which changes nothing and costs little."""

import copy
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from packweight.architectures.record import FOLDED
from packweight.checkpoints.folder.files import read_file, read_json
from packweight.checkpoints.selection import ADAPTER_CONFIG
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.lora.changes import Adapter, Change, LowRankUpdate
from packweight.models.lora.layers import NAME, factors, import_peft, lora_layers, unwrapped
from packweight.models.lora.multimodal import with_names_of
from packweight.models.placer import assign, find_places, tied_names

_PREFIX = "base_model.model."
_TOKEN_ROWS = "trainable_tokens_delta"
# The other initialisations move part of each base weight into the adapter, which then needs the remainder as its base.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Variants whose output is not that of a matrix with a low-rank update.
_NOT_LOW_RANK = ("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "layer_replication")


@dataclass(frozen=True)
class FittedFolder:
    """An adapter that is known to fit a model."""

    path: Path
    config: Any
    state: dict[str, Tensor]  # what peft loads
    base_values: dict[str, Tensor]  # parameters of the model itself that were saved along, under all tied names
    trained: dict[str, Tensor]  # modules_to_save
    resized: Any  # the model on the meta device, with the adapter's vocabulary
    adapted: Any  # the same in peft's layers, whose own parameters have their values

    def adapter(self) -> Adapter:
        if option := next((name for name in _NOT_LOW_RANK if getattr(self.config, name, None)), None):
            raise PackweightError(f"the adapter {self.path} uses {option}, so only peft can merge or convert it")
        changes: dict[str, Change] = defaultdict(Change)
        for name, values in self.base_values.items():
            changes[name].base = values
        for name, values in self.trained.items():
            changes[name].base, changes[name].trained = None, values
        for name, layer in _token_layers(self.adapted).items():
            changes[name].tokens = torch.tensor(layer.token_indices[NAME])
            changes[name].token_rows = layer.trainable_tokens_delta[NAME].data
        parameters = self.resized.state_dict()
        for name, layer in lora_layers(self.adapted).items():
            update = changes[name].low_rank = LowRankUpdate(*factors(layer), layer.scaling[NAME])
            if name not in parameters or sorted(update.shape) != sorted(parameters[name].shape):
                raise PackweightError(f"the adapter {self.path} adapts {name}, which is no matrix; merge it with peft")
            if self.config.use_dora:
                changes[name].magnitude = layer.lora_magnitude_vector[NAME].weight.data
            if self.config.lora_bias:
                if (bias := name.removesuffix("weight") + "bias") not in parameters:
                    raise PackweightError(f"the adapter {self.path} uses lora_bias, and the model has no {bias} for it")
                changes[bias].offset = layer.lora_B[NAME].bias.data * update.scale
        return Adapter(self.path, self.resized, dict(changes), self.config.lora_alpha)


def fit_folder(file: Path, config: Any) -> FittedFolder:
    """`file` holds the adapter's tensors, and `config` is the base model's."""
    saved = {key.removeprefix(_PREFIX): stored.read() for key, stored in read_file(file).items()}
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about training, and about peft's own merge
            return _fit(file, _read_config(file), saved, config)
    except PackweightError:
        raise
    except KeyError as error:
        raise _for_another_model(file, error.args[0]) from error
    except (ValueError, TypeError, RuntimeError, IndexError, AttributeError, re.error) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])  # torch lists every misfit
        raise PackweightError(f"the adapter {file} does not fit this model: {cause}") from error


def _read_config(file: Path) -> Any:
    settings = read_json(file.with_name(ADAPTER_CONFIG))
    if settings.get("peft_type") != "LORA" or settings.get("alora_invocation_tokens"):
        raise PackweightError(f"the adapter {file} is not a LoRA that applies to every token")
    if (start := settings.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
        raise PackweightError(
            f"the adapter {file} was trained on base weights that init_lora_weights={start!r} had changed; save it "
            "as a plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )
    config = import_peft().PeftConfig.from_pretrained(str(file.parent))
    config.inference_mode, config.init_lora_weights = True, True
    return config


def _check_multipliers(file: Path, trained_on: str, config: Any) -> None:
    """An adapter of the source model would need its multipliers too, and a GGUF file no longer knows them."""
    if getattr(config, FOLDED, False) and not (
        trained_on.lower().endswith(".gguf") or trained_on == config.name_or_path
    ):
        raise PackweightError(
            f"the adapter {file} was not trained on a GGUF file, whose weights include this model's multipliers; "
            f"convert it first: packweight quantize {file.parent} adapter.gguf --base SOURCE_MODEL"
        )


def _fit(file: Path, config: Any, saved: dict[str, Tensor], model_config: Any) -> FittedFolder:
    peft = import_peft()
    _check_multipliers(file, str(config.base_model_name_or_path), model_config)
    base, resized = (build_skeleton(copy.deepcopy(model_config)) for _ in range(2))
    shapes = {name: tensor.shape for name, tensor in base.state_dict().items()}
    saved = with_names_of(base, config, saved)
    if size := _new_vocabulary(base, config, saved):
        for model in (base, resized):
            model.resize_token_embeddings(size, mean_resizing=False)
    wrapped = peft.PeftModel(base, copy.deepcopy(config))
    copies = [f"{name}." for name, each in base.named_modules() if isinstance(each, peft.utils.ModulesToSaveWrapper)]

    state, base_values, trained = {}, {}, {}
    for key, tensor in saved.items():
        if ".modules_to_save." in key or "trainable_tokens_original" in key:  # saved twice
            continue
        if _is_adapters(key):
            state[key] = tensor
        elif key.startswith(tuple(copies)) and ".original_module." not in key:
            state[key] = trained[key] = tensor
        else:
            base_values[unwrapped(key)] = tensor
    for name, layer in _token_layers(base).items():
        if layer.tied_adapter:  # it has no rows of its own
            state.pop(name.replace(".weight", f".token_adapter.{_TOKEN_ROWS}"), None)
    state = {_PREFIX + key: tensor for key, tensor in state.items()}

    own = [name for name, _ in wrapped.named_parameters() if _is_adapters(name)]
    assign(wrapped, {name: nn.Parameter(torch.zeros(wrapped.get_parameter(name).shape)) for name in own})
    report = peft.set_peft_model_state_dict(wrapped, state)
    if misfits := [*report.unexpected_keys, *set(report.missing_keys).intersection(own)]:  # peft passes over these
        raise _for_another_model(file, min(misfits))
    fitted = FittedFolder(file, config, state, _under_tied_names(file, resized, base_values), trained, resized, base)
    _check_new_rows(fitted, shapes)
    return fitted


def _is_adapters(name: str) -> bool:
    return ".lora_" in name or _TOKEN_ROWS in name


def _token_layers(model: nn.Module) -> dict[str, Any]:
    kind = import_peft().tuners.trainable_tokens.TrainableTokensLayer
    return {f"{unwrapped(name)}.weight": each for name, each in model.named_modules() if isinstance(each, kind)}


def _new_vocabulary(model: Any, config: Any, saved: dict[str, Tensor]) -> int | None:
    """The size to which the embedding had been resized, if it had. peft does not record it."""
    try:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:
        return None
    if not isinstance(ends[0], nn.Embedding):
        return None
    size, names = len(ends[0].weight), {f"{name}.weight" for name, each in model.named_modules() if each in ends}
    rows = [len(tensor) for key, tensor in saved.items() if unwrapped(key) in names]
    tokens = config.trainable_token_indices or []
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    new = max(rows) if rows else max(size, *(1 + max(each, default=0) for each in lists))
    return None if new == size else new


def _under_tied_names(file: Path, model: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
    places = find_places(model)
    for name, tensor in values.items():
        if name not in places:
            raise _for_another_model(file, name)
        if tensor.shape != (shape := places[name].tensor.shape):
            raise PackweightError(
                f"the adapter {file} is for another model: its {name} is {list(tensor.shape)}, not {list(shape)}"
            )
    for group in tied_names(model, places):
        if found := [values[name] for name in group if name in values]:
            if not all(torch.equal(found[0], other) for other in found[1:]):
                raise PackweightError(
                    f"the adapter {file} is for another model: {' and '.join(group)} differ, and this one ties them"
                )
            values = values | dict.fromkeys(group, found[0])
    return values


def _check_new_rows(fitted: FittedFolder, shapes: dict[str, torch.Size]) -> None:
    """Resizing made them at random, so they cannot be made again."""
    layers = _token_layers(fitted.adapted)
    buffers = dict(fitted.resized.named_buffers())  # such as BART's bias, which is padded with zeros
    for name, tensor in fitted.resized.state_dict().items():
        if tensor.shape == shapes[name] or name in buffers or name in fitted.base_values or name in fitted.trained:
            continue
        old, tokens = shapes[name][0], set(layers[name].token_indices[NAME] if name in layers else ())
        if tensor.shape[1:] != shapes[name][1:] or sum(token >= old for token in tokens) < len(tensor) - old:
            raise PackweightError(
                f"the adapter {fitted.path} is for a vocabulary that was resized, and lacks new rows of {name}; "
                "save it with save_embedding_layers=True"
            )


def _for_another_model(file: Path, key: object) -> PackweightError:
    name = str(key).removeprefix(_PREFIX)
    return PackweightError(f"the adapter {file} is for another model: only one of them has {name}")
