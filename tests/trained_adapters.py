"""Adapters with random values, saved by peft from models that packweight has never touched."""

import copy
import warnings

import peft
import torch

_EXPERTS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")


def save_trained(model, folder, tokens=None, embeddings="auto", **options):
    """Saves a LoRA of a copy of `model`, which is first resized to `tokens`. Returns that copy, as a peft model."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options)
        trained = peft.get_peft_model(model, config).eval()
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn(parameter.shape)
        trained.save_pretrained(folder, save_embedding_layers=embeddings)
    return trained


def everywhere(model):
    """The options for a LoRA on each matrix to which llama.cpp applies one."""
    skipped = ("wpe", "per_layer_model_projection", "embed_tokens_per_layer", "projections", "modality_router")
    skipped += ("relative_attention_bias", "lm_head", "embed_tokens", "wte") if model.config.tie_word_embeddings else ()
    if hasattr(model.config, "kv_lora_rank"):
        skipped += ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj", "kv_b_proj", "lm_head")
    # peft refuses Mamba's output projection, and saves a head's bias with its LoRA.
    skipped += {"falcon_h1": ("out_proj",), "nemotron_h": ("out_proj",), "phi": ("lm_head",)}.get(
        model.config.model_type, ()
    )
    modules, parameters = [], []
    for name, weight in model.named_parameters():
        owner = name.rpartition(".")[0]
        is_layer = type(model.get_submodule(owner)).__name__.endswith(("Linear", "Embedding", "Conv1D"))
        if any(word in name for word in skipped) or name == "shared.weight":
            continue
        if is_layer and weight.dim() == 2:
            modules.append(owner)
        elif name.endswith(_EXPERTS) or (weight.dim() == 2 and name.endswith(".weight")):
            parameters.append(name)
    return {"target_modules": modules, "target_parameters": parameters or None}
