"""Small random transformers models, and their dense twins."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import packweight as pw

_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "mixtral": _EXPERTS,
    "qwen2_moe": {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 64},
    "qwen3_moe": _QWEN_EXPERTS,
    "granitemoe": _EXPERTS,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {**_EXPERTS, "head_dim": 32},
}
IDS = torch.randint(3, 96, (2, 9), generator=torch.Generator().manual_seed(0))


def tiny_model(model_type, **changes):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **sizes | tokens | MIXTURES.get(model_type, {}) | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def character_tokenizer(**options):
    """A token for each printable ASCII character, which fills the vocabulary of a tiny model."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", *map(chr, range(32, 127))])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, **options)


def dense_twin(model):
    """A model that packweight has never touched, with the decoded weights of this one."""
    twin = type(model)(copy.deepcopy(model.config)).to(model.dtype).eval()
    state = model.state_dict()
    twin.load_state_dict({name: w.dequantize() if isinstance(w, pw.PackedTensor) else w for name, w in state.items()})
    return twin


def packed_formats(model):
    weights = model.named_parameters(remove_duplicate=False)
    return {name: weight.format for name, weight in weights if isinstance(weight, pw.PackedTensor)}


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits
