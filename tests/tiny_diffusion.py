"""Small random diffusers transformers, and pipelines that run them without a text encoder or a VAE."""

import diffusers
import torch

import packweight as pw

SIZES = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
NO_TEXT = {"text_encoder": None, "tokenizer": None, "vae": None}


def flux_transformer():
    sizes = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)}
    return diffusers.FluxTransformer2DModel(**SIZES, **sizes, num_single_layers=1)


def wan_transformer():
    return diffusers.WanTransformer3DModel(**SIZES, text_dim=32, freq_dim=32, ffn_dim=64, rope_max_seq_len=32)


def pipeline_of(transformer):
    parts = {"transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), **NO_TEXT}
    if isinstance(transformer, diffusers.WanTransformer3DModel):
        return diffusers.WanPipeline(**parts)
    return diffusers.FluxPipeline(**parts, text_encoder_2=None, tokenizer_2=None)


def run(pipeline):
    generator = torch.Generator().manual_seed(0)
    text = torch.randn(1, 4, 32, generator=generator).to(pipeline._execution_device, pipeline.transformer.dtype)
    is_wan = isinstance(pipeline, diffusers.WanPipeline)
    options = {"num_frames": 5} if is_wan else {"pooled_prompt_embeds": text[:, 0]}
    options |= {"height": 32, "width": 32, "num_inference_steps": 2, "guidance_scale": 1.0, "output_type": "latent"}
    pipeline.set_progress_bar_config(disable=True)
    with pw.precision("exact"):
        return pipeline(prompt_embeds=text, generator=generator, **options)[0]
