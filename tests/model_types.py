"""A tiny random model of any type in the installed transformers, made by shrinking the type's default config."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from model_type_changes import CHANGES
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MODEL_TYPES = [(task, model_type) for task, names in TASKS.items() for model_type in names]
IDS = torch.arange(5, 101, 8)[None]

_VOCABULARY, _HEAD_SIZE, _MOST_WEIGHTS = 256, 32, 30_000_000
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
# The first pattern that matches a whole key gives its size.
_SIZES = {
    r"type_vocab_size|ffn_multiple_of|heads_per_ngram": None,
    r".*vocab_size.*|codebook_size|num_embeddings|.*_vocab": _VOCABULARY,
    r"rotary_dim|.*(d_state|state_size)|(mamba_)?chunk_size": 16,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|mamba_(d_head|headdim)|.*lora_rank": _HEAD_SIZE,
    r"n_groups?|topk_group|mamba_n_?groups|num_(shared|expert)_(experts|groups?)|n_shared_experts": 1,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r".*experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts": 2,
    r".*(num|n)_(\w+_)?experts|(zero_)?expert_num": 4,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r".*heads?|num_(query|key_value)_groups": 2,
    r"(num|n)_(\w+_)?(layers?|blocks)|(\w+_)?(en|de)coder_layers|depth|layers|num_self_attends_per_block": 2,
    r".*(intermediate|ffn|ff|mlp|inner|feed_?forward)(_hidden)?(_size|_dim)?(_mlp)?|dff|mamba_d_ssm": 128,
    r".*(hidden|embed|embedding|emb|model|proj|projection|output|bottleneck)_(size|dim)s?|hidden_size_\w+": 64,
    r"d_model|d_embed|d_latents|n_embd|dim|.*width|adapter_(in|out)_dim|codebook_dim|share_expert_dim": 64,
    r"(base|latent)_channels": 32,
    r"image_size": 448,
}
# Configs leave these to the checkpoint, or work them out from sizes that are no longer the same.
_NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "n_group")
_NEEDED += ("topk_group", "vocab_size")
_DERIVED = ("per_layer_config", "qk_head_dim", "attention_hidden_size", "attention_head_dim")


class UnbuildableError(Exception):
    """Stock transformers cannot build or run a tiny model of the type."""


def _size(key, value):
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    if size is None or value <= 0:
        return value
    return size if ("head" in key and value > 1) or key == "vocab_size" else min(size, value)


def _shrunk(settings, tokens):
    counts = [settings.get(key) for key in _LAYER_COUNTS]
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and all(isinstance(inner, str) for inner in value):
            value = _shrunk(value, tokens)
        elif type(value) is int and re.search(r"(token|image|video|audio|pad|bos|eos)\w*_(id|index)$", key):
            value = value if value < 5 else tokens.setdefault(value, _VOCABULARY - 1 - len(tokens))
        elif type(value) is int or (value is None and key in _NEEDED):
            value = _size(key, 1000 if value is None else value)
        elif key == "eos_token_id" and value:
            value = 2
        elif isinstance(value, list | tuple) and len(value) in counts and len(value) > 2 and "section" not in key:
            other = next((each for each in value if each != value[0]), value[1])  # so that both kinds of layer stay
            value = [_size(key, each) if type(each) is int else each for each in (value[0], other)]
        if key not in _DERIVED:
            small[key] = value
    if "mrope_section" in (rope := small.get("rope_parameters") or {}):
        rope["mrope_section"] = _sections(rope)
    return small


def _sections(rope):
    pairs = int(_HEAD_SIZE * rope.get("partial_rotary_factor", 1)) // 2
    return [pairs // 4, pairs // 4, pairs // 2]


def _changed(settings):
    """With what the table has for its type, and for that of each config inside it."""
    settings = {key: _changed(value) if isinstance(value, dict) else value for key, value in settings.items()}
    for path, value in copy.deepcopy(CHANGES.get(settings.get("model_type"), {})).items():
        *parents, key = path.split(".")
        inner = settings
        for parent in parents:
            inner = inner[parent]
        inner[key] = value
    return settings


def tiny_model_of(task, model_type):
    """The model, and a function that gives its outputs, or those of another model like it, for fixed inputs."""
    try:
        model_class = getattr(transformers, TASKS[task][model_type])
        settings = _changed(_shrunk(model_class.config_class().to_dict(), {}))
        settings |= {"is_decoder": True} if task == "causal" and "is_decoder" in settings else {}
        config = model_class.config_class.from_dict(settings)
        with torch.device("meta"):
            sizes = {name: weight.numel() for name, weight in model_class(copy.deepcopy(config)).named_parameters()}
        if sum(sizes.values()) > _MOST_WEIGHTS:
            raise ValueError(f"{max(sizes, key=sizes.get)} is still large")
        model = model_class(config).float().eval()
        for name, parameter in model.named_parameters():  # so that no norm is all ones, and no bias or gate all zeros
            if parameter.is_floating_point() and name not in model._keys_to_ignore_on_save:
                parameter.data += 0.05 * torch.randn_like(parameter)
        return model, _runner(model)
    except Exception as error:
        raise UnbuildableError(f"{type(error).__name__}: {error}") from error


def load_with_bitsandbytes(model_class, folder):
    stock, report = model_class.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(report.values())
    return stock


def _images(config):
    """An image in each of the forms that vision towers take."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None)
    size, patch = (getattr(vision, key, None) or 64 for key in ("image_size", "patch_size"))
    size, patch = (each if isinstance(each, int) else each[0] for each in (size, patch))
    whole, sizes = torch.randn(1, 3, size, size), torch.tensor([[size, size]])
    yield {"pixel_values": whole}
    yield {"pixel_values": whole[None]}
    yield {"pixel_values": whole, "image_sizes": sizes}
    for shape in ((3 * getattr(vision, "temporal_patch_size", 1) * patch**2,), (3, patch, patch)):
        yield {"pixel_values": torch.randn(16, *shape), "image_grid_thw": torch.tensor([[1, 4, 4]])}


def _text_inputs(model):
    text = {"input_ids": IDS, "use_cache": False}
    text |= {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    yield text
    names = inspect.signature(model.forward).parameters
    more = {"qformer_input_ids": IDS, "bbox": torch.rand(1, 12, 4), "flattened_patches": torch.ones(1, 4, 770)}
    more |= {"image_attention_mask": torch.ones(1, 12, 1, dtype=torch.bool), "attention_mask": torch.ones_like(IDS)}
    more |= {"image_embeds_position_mask": torch.zeros_like(IDS), "lang_ids": torch.zeros(1, dtype=torch.long)}
    text = {name: value for name, value in (text | more).items() if name in names}
    yield from (text | image for image in [{}, *_images(model.config)])


def _flat(output):
    if isinstance(output, transformers.utils.ModelOutput):
        output = next(output[key] for key in ("logits", "pooler_output", "last_hidden_state") if key in output)
    return output.flatten() if isinstance(output, torch.Tensor) else torch.cat([_flat(each) for each in output])


@torch.no_grad()
def _call(function, inputs):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        output = _flat(function(**inputs))
    if not output.isfinite().all():
        raise ValueError("the outputs are not finite")
    return output


def _first_that_runs(function, candidates):
    errors = []
    for inputs in candidates:
        try:
            _call(function, inputs)
        except Exception as error:
            errors.append(error)
        else:
            return inputs
    raise errors[0]


def _runner(model):
    calls = {"forward": _first_that_runs(model.forward, _text_inputs(model))}
    with contextlib.suppress(Exception):  # some towers take their images in a form of their own
        calls["get_image_features"] = _first_that_runs(model.get_image_features, _images(model.config))
    return lambda other: {method: _call(getattr(other, method), inputs) for method, inputs in calls.items()}
