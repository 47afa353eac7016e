"""Reads a stock decoder, and the model around it, into the descriptions that the engine runs."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from packweight.architectures.families import FAMILIES, MULTIMODAL
from packweight.engine.checks import require
from packweight.engine.decoder import (
    AltUp,
    Decoder,
    Embedding,
    Ends,
    Layer,
    LayerInput,
    LayerInputs,
    Projection,
    Rotary,
    Streams,
)
from packweight.models.fused.feed_forward import read_feed_forward
from packweight.models.fused.mixers import read_mixer
from packweight.models.fused.reader import Reader, check_modules, child

# A step calls these modules, or else `describe_ends` reads them.
ENDS = ("embed_tokens", "embed_tokens_per_layer", "rotary_emb", "pos_emb")


def describe(decoder: Any) -> Decoder:
    """Raises UnsupportedError unless every module and parameter is one that the engine knows how to stand in for."""
    members = {name: module for name, module in decoder.named_children() if name not in ENDS}
    for name, module in members.items():
        check_modules(module, name, type(decoder).__module__)
    require(len(decoder.layers) == decoder.config.num_hidden_layers, "the config has another number of layers")
    reader, kinds = Reader(decoder.config), rotary_kinds(decoder)
    description = Decoder(
        layers=tuple(_layer(reader, layer, index, kinds) for index, layer in enumerate(decoder.layers)),
        norm=reader.norm(getattr(decoder, reader.family.final_norm)),
        rotary_pairs=tuple(_rotary_value(decoder, kind, "inv_freq").numel() for kind in kinds),
        embedding_scale=vars(decoder).get("embedding_multiplier", 1),
        layer_inputs=_layer_inputs(reader, decoder) if hasattr(decoder, "per_layer_model_projection") else None,
        streams=_streams(reader, decoder) if hasattr(decoder, "altup_projections") else None,
    )
    for prefix, module in members.items():
        for name, parameter in module.named_parameters(prefix):
            require(id(parameter) in reader.taken, f"it has no use for {name}")
    require(reader.found_packed, "no layer is packed")
    return description


def rotary_module(decoder: Any) -> Any:
    return decoder.pos_emb if hasattr(decoder, "pos_emb") else decoder.rotary_emb  # LFM2's mixtures, in 5.17


def rotary_kinds(decoder: Any) -> list[tuple[str, ...]]:
    """The rotary module's further arguments, for each table that a step needs."""
    if rotary_module(decoder) is None:
        return []
    by_type = FAMILIES[decoder.config.model_type].rotary_by_layer_type
    return [(kind,) for kind in sorted(set(decoder.config.layer_types))] if by_type else [()]


def check_position(config: Any, last_position: int) -> None:
    """For a family that scales late queries."""
    rope = config.rope_parameters
    is_early = last_position < rope["original_max_position_embeddings"]
    require(is_early or not rope["llama_4_scaling_beta"], "its queries are scaled on the way")


def _rotary_value(decoder: Any, kind: tuple[str, ...], name: str) -> Any:
    value = getattr(rotary_module(decoder), "_".join((*kind, name)), None)
    require(value is not None, f"its rotary module has no {name}")
    return value


def _layer(reader: Reader, module: Any, index: int, kinds: list[tuple[str, ...]]) -> Layer:
    norms = [reader.optional_norm(module, name) for name in reader.family.norms]
    mlp, experts = read_feed_forward(reader, module)
    return Layer(
        mixer=read_mixer(reader, module, index, kinds),
        before_mixer=norms[0],
        after_mixer=norms[1],
        before_feed_forward=norms[2],
        after_feed_forward=norms[3],
        mlp=mlp,
        experts=experts,
        residual_scale=getattr(module, "residual_multiplier", 1),
        output_scale=reader.vector(module, "layer_scalar"),
        layer_input=_layer_input(reader, module) if hasattr(module, "per_layer_input_gate") else None,
        altup=_altup(reader, module) if hasattr(module, "altup") else None,
    )


def _layer_input(reader: Reader, module: Any) -> LayerInput:
    gate, output = (reader.projection(module, name) for name in ("per_layer_input_gate", "per_layer_projection"))
    return LayerInput(gate, output, reader.gating(module), reader.norm(module.post_per_layer_input_norm))


def _layer_inputs(reader: Reader, decoder: Any) -> LayerInputs:
    return LayerInputs(
        reader.projection(decoder, "per_layer_model_projection"),
        reader.norm(decoder.per_layer_projection_norm),
        float(child(decoder, "per_layer_model_projection_scale", "per_layer_projection_scale")),
        float(decoder.per_layer_input_scale),
    )


def _altup(reader: Reader, module: Any) -> AltUp:
    altup, laurel = module.altup, module.laurel
    output_scale = reader.vector(altup, "correct_output_scale")
    return AltUp(
        router_norm=replace(reader.norm(altup.router_norm), factor=float(altup.router_input_scale)),
        router=reader.projection(altup, "modality_router"),
        prediction=reader.projection(altup, "prediction_coefs"),
        correction=reader.projection(altup, "correction_coefs"),
        laurel_down=reader.projection(laurel, "linear_left"),
        laurel_up=reader.projection(laurel, "linear_right"),
        laurel_norm=reader.norm(laurel.post_laurel_norm),
        output_scale=output_scale if reader.config.altup_correct_scale else None,
    )


def _streams(reader: Reader, decoder: Any) -> Streams:
    spread, gather = (
        tuple(Projection((reader.linear(module),)) for module in modules)
        for modules in (decoder.altup_projections, decoder.altup_unembed_projections)
    )
    return Streams(spread, gather, reader.config.altup_active_idx)


def describe_ends(model: Any, decoder: Any, last_position: int) -> Ends:
    """The embeddings, RoPE and head with which `model` generates, for positions up to `last_position`."""
    reader, home = Reader(decoder.config), type(decoder).__module__
    config, family = decoder.config, reader.family
    scale = 1 / config.logits_scaling if family.scales_logits else 1
    softcap = (config.final_logit_softcapping or 0) if family.caps_logits else 0
    if type(model).__module__ != home or model.model is not decoder:
        wrapper = MULTIMODAL.get(model.config.model_type)
        require(wrapper and scale == 1 and (wrapper.caps_logits or not softcap), "the model has a head of its own")
    if family.scales_late_queries:
        check_position(config, last_position)
    check_modules(model.lm_head, "lm_head", home)
    require(type(rotary_module(decoder)).__module__ in (home, "builtins"), "the rotary module is not the stock one")
    per_layer = child(decoder, "embed_tokens_per_layer")
    return Ends(
        embedding=_embedding(reader, decoder.embed_tokens, home),
        layer_embedding=None if per_layer is None else _embedding(reader, per_layer, home),
        rotaries=tuple(_rotary(decoder, kind, last_position) for kind in rotary_kinds(decoder)),
        head=reader.projection(model, "lm_head"),
        logit_scale=scale,
        softcap=softcap,
    )


def _embedding(reader: Reader, module: Any, home: str) -> Embedding:
    stock = type(module) is nn.Embedding or type(module).__module__ == home
    require(stock and module.max_norm is None, "the embedding is not the stock one")
    scale: Tensor | None = getattr(module, "embed_scale", None)
    return Embedding(reader.linear(module), 1 if scale is None else float(scale.to(module.weight.dtype)))


def _rotary(decoder: Any, kind: tuple[str, ...], last_position: int) -> Rotary:
    module = rotary_module(decoder)
    rope_type, settings = module.rope_type, module.config.rope_parameters
    if kind:
        rope_type, settings = rope_type[kind[0]], settings[kind[0]]
    name = "inv_freq"
    if "dynamic" in rope_type or rope_type == "longrope":
        limit = settings["original_max_position_embeddings"] if rope_type == "longrope" else module.original_max_seq_len
        require(last_position + 1 < limit, "its RoPE changes on the way")
        name = "original_inv_freq"
    return Rotary(_rotary_value(decoder, kind, name), float(_rotary_value(decoder, kind, "attention_scaling")))
