"""A tiny chat model with a token for each byte, and a template with reasoning and tools."""

import torch
from tiny_models import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import packweight as pw

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
_MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def chat_tokenizer(template=TEMPLATE, special=("<|start|>",)):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pipeline = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="<|end|>", chat_template=template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(_MARKS)
    return tokenizer


def chat_model(model_type="llama", **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 288, "max_position_embeddings": 2048, "eos_token_id": 256}
    return pw.quantize_model(tiny_model(model_type, **sizes | changes), "q8_0")
