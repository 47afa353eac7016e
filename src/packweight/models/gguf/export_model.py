"""A transformers model as a GGUF file: llama.cpp's keys, names and storage of small tensors, or else its own."""

import copy
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.matrices import LATENT_KEYS, is_matrix
from packweight.architectures.ollama import is_of_another_model
from packweight.architectures.record import Values, layer_number
from packweight.architectures.vision.table import tower_of_type
from packweight.checkpoints.gguf.file_types import commonest_type, file_type_keys
from packweight.checkpoints.gguf.writing import PLAIN_TYPES, GGUFWriter, Tensors
from packweight.checkpoints.mmproj import mmproj_beside
from packweight.checkpoints.publishing import Output, finish_file
from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.models.embedding.gguf_keys import export_modules, loaded_dense_layers
from packweight.models.gguf.config import export_metadata
from packweight.models.gguf.export_tokenizer import export_tokenizer, token_type_keys, tokenizer_keys
from packweight.models.gguf.form import llama_form
from packweight.models.gguf.generation import with_generation_config
from packweight.models.gguf.weights import export_tensors
from packweight.models.origin import check_vocabulary, origin_of
from packweight.models.pretrained import StoredModel, open_model
from packweight.models.vision.export import TowerWriter, UnstatedTowerError
from packweight.tensor import PackedTensor

_TOKENIZER_KEYS = ("tokenizer.", "packweight.tokenizer")


class ModelGGUFWriter:
    """Makes and checks the header at once, from `model` and the tensors in `planned`, all of which may lack values.

    Tensors go by the model's names, without tied copies. `keys` are stated besides, in place of those about types.
    `claim` makes the vision tower's file one of the caller's outputs, and its matrices take `tower_dtype`.
    """

    def __init__(
        self,
        output: Output,
        model: Any,
        planned: Mapping[str, Tensor],
        tokenizer: Any,
        claim: Callable[[Output], Output],
        keys: Values | None = None,
        tower_dtype: torch.dtype | None = None,
    ) -> None:
        self._model, self._form = model, llama_form(model)
        self._config = self._form.config if self._form else _own_config(model, planned)
        self._source = None if _had_tower_inside(model) else _reopen(model)
        try:
            settings, self._derived = self._settings(self._config)
            self._tower, cause = self._plan_tower(planned, settings, tokenizer, tower_dtype)
            if cause:
                _refuse_other_tower(model, mmproj_beside(output.path), cause)
            stated = self._with_text_keys(self._over_loaded(settings), tokenizer)
            stated = self._with_pooling(stated | token_type_keys(self._config))
            self._untouched, self._carried = self._compare_with_source(planned)
            stand_ins = [(name, _stand_in(tensor)) for name, tensor in self._exported(planned.items())]
        except PackweightError as error:
            raise PackweightError(f"cannot write {output.path}: {error}") from error
        if self._tower:
            self._tower.open(claim(output.sibling(mmproj_beside(output.path))))
        self._warn(planned, cause)
        if keys is None:
            keys = self._type_keys(stand_ins)
        else:
            stated = {key: value for key, value in stated.items() if not key.startswith("quantize.")}
        self._output, self._writer = output, GGUFWriter(output, stated | keys, stand_ins)

    def write(self, tensors: Tensors) -> None:
        self._writer.write(self._exported(self._tower.setting_aside(tensors) if self._tower else tensors))
        if self._tower:
            self._tower.write()
            finish_file(self._output.draft, like=None)  # so that the two take their places at nearly the same time

    def size_beside(self, tensors: Tensors) -> int:
        """At most what the files take with these tensors, beside the values of the language model's others."""
        return self._writer.size_beside(self._exported(tensors)) + (self._tower.size() if self._tower else 0)

    def _plan_tower(
        self, planned: Mapping[str, Tensor], keys: Values, tokenizer: Any, dtype: torch.dtype | None
    ) -> tuple[TowerWriter | None, str]:
        """Or else why there is none."""
        if not self._form or self._form.prefixes is None:
            return None, ""
        try:
            return TowerWriter(self._model, planned, self._config, keys, tokenizer, dtype), ""
        except UnstatedTowerError as error:
            return None, str(error)

    def _settings(self, config: Any) -> tuple[Values, Values]:
        if not self._form:
            return {"general.architecture": config.model_type, "config": config.to_json_string()}, {}
        keys, tensors = export_metadata(config)
        return keys | {"general.type": "model"}, tensors

    def _over_loaded(self, settings: Values) -> Values:
        """The keys of the file that the model came from, if it did, but for the settings that have changed since."""
        loaded, path = getattr(self._model, "gguf_keys", None), origin_of(self._model).path
        if not loaded:
            return settings | ({"general.name": _model_name(path)} if path else {})
        architecture, original = getattr(self._model, "_packweight_gguf_origin", (None, self._config))
        if _had_tower_inside(self._model):
            return {key: value for key, value in loaded.items() if not key.startswith(f"{architecture}.")} | settings
        if self._source:  # its config also shows what `config=` changed
            architecture, original = self._source.checkpoint.metadata.get("general.architecture"), self._source.config
        is_same = _comparable(original) == _comparable(self._config)
        embedded = {"config": self._config.to_json_string()}
        if not self._form:
            return loaded if is_same and "config" in loaded else loaded | embedded
        if "config" in loaded and f"{architecture}.block_count" not in loaded:  # it had the model's own names
            return {key: value for key, value in loaded.items() if key != "config"} | settings
        record = self._form.architecture
        layout = {f"{architecture}.{key}": settings[f"{record.name}.{key}"] for key in record.layout_keys}
        loaded = loaded if layout.keys() <= loaded.keys() else loaded | layout
        if is_same:
            return loaded
        before = self._settings(original)[0]

        def renamed(key: str) -> str:  # several architectures are read as one model type, and the file keeps its own
            return key.replace(f"{settings['general.architecture']}.", f"{architecture}.", 1)

        gone = set(map(renamed, before.keys() - settings.keys()))
        changed = {renamed(key): value for key, value in settings.items() if value != before.get(key)}
        keys = {key: value for key, value in loaded.items() if key not in gone} | changed
        return keys | embedded if "config" in loaded else keys

    def _with_text_keys(self, keys: Values, tokenizer: Any) -> Values:
        model, origin = self._model, origin_of(self._model)
        generation = model.generation_config if model.can_generate() else None
        if tokenizer is None:
            check_vocabulary(model)
        if tokenizer is not None or not hasattr(model, "gguf_keys"):
            keys = {key: value for key, value in keys.items() if not key.startswith(_TOKENIZER_KEYS)}
            is_own = tokenizer is None  # which is left out, with a warning, if it cannot be stored
            keys |= (
                tokenizer_keys(self._config, origin.tokenizer())
                if is_own
                else export_tokenizer(tokenizer, self._config)
            )
        elif generation is None or generation.to_dict() == origin.generation:
            return keys
        return with_generation_config(keys, generation, self._config)

    def _with_pooling(self, keys: Values) -> Values:
        files = origin_of(self._model).files
        if hasattr(self._model, "gguf_keys"):
            self._derived |= loaded_dense_layers(files, keys)
            return keys
        pooling, dense = export_modules(files, keys["general.architecture"], bool(self._form))
        self._derived |= dense
        return keys | pooling

    def _compare_with_source(self, planned: Mapping[str, Tensor]) -> tuple[set[str], list[str]]:
        """The source file's tensors that the model has unchanged, and those that are no part of the model.

        Loading casts dense tensors, rounds those that it shifts, and decodes latent attention's keys, so the former
        get the file's bytes back. The latter are draft layers, a vision tower, and the projections of layers that
        share their keys.
        """
        if self._source is None:
            return set(), []
        checkpoint, config = self._source.checkpoint, self._source.config
        untouched, unused = set(), set()
        if self._form:  # the source is opened as the language model alone
            planned = {str(self._form.text_name(name)): tensor for name, tensor in planned.items()}
        for name, stored in self._source.tensors():
            names = (self._form.architecture.file_names(name) or ()) if self._form else (name,)
            current = planned.get(name)
            if current is None:
                unused |= set(names)
            elif isinstance(current, PackedTensor) and names and names[0].endswith(LATENT_KEYS):
                untouched |= set(names) if _has_values_of(current, stored) else set()
            elif not isinstance(current, PackedTensor) and not current.is_meta and current.numel() == stored.numel():
                stored = stored.dequantize() if isinstance(stored, PackedTensor) else stored
                untouched |= set(names) if torch.equal(stored.to(current).reshape(current.shape), current) else set()
        self._derived = {name: tensor for name, tensor in self._derived.items() if name not in unused}
        untouched -= self._laid_out_anew(checkpoint.metadata, planned)
        untouched |= {
            name
            for name, tensor in self._derived.items()
            if name in checkpoint.tensors and _close(tensor, checkpoint.read(name))
        }
        carried = [
            name
            for name in (checkpoint.tensors if self._form else ())
            if is_of_another_model(name)
            or (name.startswith("blk.") and (name in unused or (layer_number(name) or 0) >= config.num_hidden_layers))
        ]
        return untouched & checkpoint.tensors.keys(), carried

    def _laid_out_anew(self, loaded: Values, planned: Mapping[str, Tensor]) -> set[str]:
        """The transformed tensors, if the source file has other layout keys: its bytes would not fit the new ones."""
        entry = self._form.architecture if self._form else None
        if not entry or all(f"{entry.name}.{key}" in loaded for key in entry.layout_keys):
            return set()
        return {stored for name in planned if entry.transforms_of(name) for stored in entry.file_names(name) or ()}

    def _exported(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        form, source = self._form, self._source
        if form:
            yield from ((name, self._as_stored(name, tensor)) for name, tensor in self._derived.items())
            text = ((text_name, tensor) for name, tensor in tensors if (text_name := form.text_name(name)))
            tensors = export_tensors(form.config, text)
        for name, tensor in tensors:
            yield name, self._as_stored(name, tensor)
        if source:
            yield from ((name, source.checkpoint.read(name)) for name in self._carried)

    def _as_stored(self, name: str, tensor: Tensor) -> Tensor:
        if self._source and name in self._untouched:
            return self._source.checkpoint.read(name)
        if not tensor.is_floating_point():
            return tensor if tensor.dtype in PLAIN_TYPES else tensor.long()
        if not self._form or is_matrix(name, tensor.shape):
            return tensor
        if isinstance(tensor, PackedTensor):
            return tensor.dequantize(torch.float32) if tensor.format in FLOAT_BLOCKS else tensor
        return tensor.float()

    def _type_keys(self, tensors: Tensors) -> Values:
        written = commonest_type(
            (tensor.format if isinstance(tensor, PackedTensor) else PLAIN_TYPES.get(tensor.dtype, ""), tensor.shape)
            for _, tensor in tensors
        )
        if not hasattr(self._model, "gguf_keys"):
            return file_type_keys(written)
        is_new = self._source and written not in {info.format for info in self._source.checkpoint.tensors.values()}
        return file_type_keys(written) if is_new or origin_of(self._model).quantized else {}

    def _warn(self, planned: Mapping[str, Tensor], cause: str) -> None:
        name = type(self._model).__name__
        if not self._form:
            warnings.warn(
                f"llama.cpp's form of a {name} is not known, so the file keeps the model's own names and config, "
                "and only packweight reads it",
                stacklevel=2,
            )
        elif self._tower:
            if any("audio" in key for key in planned):
                warnings.warn(f"the audio tower of this {name} is left out. A folder format keeps it", stacklevel=2)
        elif left_out := [math.prod(each.shape) for key, each in planned.items() if not self._form.text_name(key)]:
            warnings.warn(
                f"the file holds the language model of this {name}, and takes only text: {sum(left_out):,} values for "
                f"images or sound are left out, as {cause}. A folder format such as nf4 keeps them",
                stacklevel=2,
            )


def _refuse_other_tower(model: Any, tower: Path, cause: str) -> None:
    """Loading would find it by its name, and nothing in it says that it is another model's."""
    if tower_of_type(model.config.model_type) and tower.exists():
        raise PackweightError(
            f"its tower is left out, as {cause}, and {tower} would be taken for it; move that, or give another name"
        )


def _own_config(model: Any, state: Mapping[str, Tensor]) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if "lm_head.weight" in state:
        config.tie_word_embeddings = False
    return config


def _stand_in(tensor: Tensor) -> Tensor:
    """Exporting makes copies, which should not pile up."""
    return tensor.detach().to("meta")


def _had_tower_inside(model: Any) -> bool:
    """Such a file is Ollama's. Without its tower it would be taken for llama.cpp's, so it gets llama.cpp's keys."""
    return bool(origin_of(model).mmproj) and any(".vision." in key for key in getattr(model, "gguf_keys", ()))


def _reopen(model: Any) -> StoredModel | None:
    """The GGUF file that the model was read from, if it is still there."""
    path = origin_of(model).path
    try:
        source = open_model(path) if path and hasattr(model, "gguf_keys") else None
    except PackweightError:
        return None
    return source if source and getattr(source.checkpoint, "keys_to_save", dict)() == model.gguf_keys else None


def _comparable(config: Any) -> Values:
    """The settings, less those that loading itself sets."""

    def own(values: Values) -> Values:
        return {key: value for key, value in values.items() if key not in ("architectures", "dtype")}

    return json.loads(config.to_json_string(), object_hook=own)


def _has_values_of(current: PackedTensor, stored: Tensor) -> bool:
    stored = stored.dequantize(torch.float32) if isinstance(stored, PackedTensor) else stored.float()
    return torch.equal(current.dequantize(torch.float32).cpu(), stored)


def _close(one: Tensor, other: Tensor) -> bool:
    other = other.dequantize(torch.float32) if isinstance(other, PackedTensor) else other
    return one.shape == other.shape and torch.allclose(one.float(), other.float(), rtol=1e-5)


def _model_name(path: Path) -> str:
    """In the Hub's cache, a model lies in models--OWNER--NAME/snapshots/COMMIT."""
    return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
