"""The methods that transformers' and diffusers' models have in common, for packed weights."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch

from packweight import upstream
from packweight.checkpoints.folder.output import FolderOutput
from packweight.errors import PackweightError
from packweight.models.equip import memory_footprint
from packweight.models.origin import origin_of, was_quantized
from packweight.models.parameters import is_packed_share
from packweight.models.source_guard import is_source
from packweight.models.stand_ins import StandIn
from packweight.quantizer.size import byte_count

# The keys of config.json that say how the weights are stored.
LAYOUT_KEYS = ("quantization_config", "quantization_bit", "transformers_weights")
_HUB_OPTIONS = ("commit_message", "create_pr", "private", "token")


class PackedFootprint(StandIn):
    name = "get_memory_footprint"

    def __call__(self, return_buffers: bool = True) -> int:
        return memory_footprint(self.module, return_buffers)


class SavePretrained(StandIn):
    """The libraries let a quantizer change the tensors, but not the config and the files that a layout needs too."""

    name = "save_pretrained"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from packweight.integrations.adoption import adopt
        from packweight.models.save_pretrained import save_pretrained

        model, stock = self.module, self.__wrapped__
        given = inspect.signature(stock).bind(*arguments, **options).arguments
        given |= given.pop("kwargs", {})
        state, is_transformers = given.get("state_dict"), not hasattr(model, "save_config")
        only_adapters = is_transformers and upstream.has_own_adapters(model)
        tensors, folder = state or model.state_dict(), given["save_directory"]
        if not only_adapters and is_transformers and any(".base_layer." in name for name in tensors):
            raise PackweightError(
                "this model has an adapter in its layers. Save the adapter through the PeftModel that holds it, "
                "or merge it with `merge_and_unload` or `packweight quantize BASE OUTPUT --adapter ADAPTER`"
            )
        # Ours keeps rounded values from replacing their originals.
        needs_guard = was_quantized(model) and is_source(FolderOutput(folder, overwrite=True), origin_of(model))
        if only_adapters or not (needs_guard or any(map(is_packed_share, tensors.values()))):
            adopt(model)  # or it may call itself quantized
            return stock(*arguments, **options)
        if unsupported := next((name for name in ("variant", "distributed_checkpoint") if given.get(name)), None):
            raise PackweightError(f"packed weights are not saved with {unsupported}=; give them a folder of their own")
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not given.get("is_main_process", True) or (is_distributed and torch.distributed.get_rank()):
            return None
        save_pretrained(
            model,
            folder,
            state,
            byte_count(given.get("max_shard_size") or 0, "max_shard_size"),
            bool(given.get("overwrite")),
        )
        if is_transformers:  # many scripts call `config.save_pretrained` next
            written = json.loads((Path(folder).expanduser() / "config.json").read_bytes())
            for key in LAYOUT_KEYS:
                vars(model.config).pop(key, None)
            vars(model.config).update({key: written[key] for key in LAYOUT_KEYS if key in written})
        if given.get("push_to_hub"):
            hub = {name: given[name] for name in _HUB_OPTIONS if name in given}
            model.push_to_hub(given.get("repo_id") or Path(folder).resolve().name, **hub)
        return None
