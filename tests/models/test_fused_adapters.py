"""peft's adapters on the engine, against peft's own layers."""

import pytest
import torch
from engine_models import ordinary, packed_model
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from support import relative_error
from tiny_models import IDS

import packweight as pw

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]


def lora(**options):
    return LoraConfig(
        **{"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    )


def logits(model):
    """Of a forward pass, and of a step of `generate`."""
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    return torch.cat([model(IDS).logits[:, -1], *model.generate(IDS, **options).logits])


def checked_logits(model, path="fused"):
    assert pw.execution_path(model).startswith(path)
    result = logits(model)
    assert relative_error(result, ordinary(logits, model)) < 3e-3
    return result


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"r": 5, "use_rslora": True, "rank_pattern": {"q_proj": 33}}),
        ("llama", {"target_modules": ["lm_head", "v_proj"]}),
        ("qwen3_5_text", {}),
        ("gemma3n_text", {}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_b_proj"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate.weight"]}),
    ],
)
def test_adapters_run_on_the_engine(family, options):
    model = packed_model(family)
    before = logits(model)
    assert relative_error(checked_logits(get_peft_model(model, lora(**options))), before) > 0.01


def test_every_change_to_the_adapters_is_seen():
    model = packed_model()
    plain, model = logits(model), get_peft_model(model, lora())
    model.add_adapter("other", lora(r=4))
    layer, seen = model.get_submodule("base_model.model.model.layers.0.self_attn.v_proj"), [plain]
    for change in (
        lambda: None,
        lambda: model.set_adapter("other"),
        lambda: model.base_model.set_adapter(["default", "other"]),
        lambda: layer.set_scale("other", 5),
        lambda: layer.lora_B["default"].weight.mul_(-3),
    ):
        change()
        seen.append(checked_logits(model))
        assert min(relative_error(seen[-1], earlier) for earlier in seen[:-1]) > 0.01
    model.base_model.merge_adapter()
    assert relative_error(checked_logits(model), seen[-1]) < 3e-3
    model.base_model.unmerge_adapter()
    model.set_adapter("default")
    with model.disable_adapter():
        assert torch.equal(checked_logits(model), plain)
    assert torch.equal(logits(model.unload()), plain)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"modules_to_save": ["norm"]}])
def test_other_kinds_run_on_the_modules(options):
    checked_logits(get_peft_model(packed_model(), lora(**options)).eval(), "modules")


@pytest.mark.parametrize("options", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}])
def test_adapted_ends_take_effect(options):
    model = get_peft_model(packed_model(), lora(**options)).eval()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.neg_()
    checked_logits(model)


def test_dropout_counts_only_in_training():
    model = get_peft_model(packed_model(), lora(lora_dropout=0.5))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.train()
    assert pw.execution_path(model) == "modules (the model is in training mode)"
    checked_logits(model.eval())


def test_a_learnt_prompt_takes_effect():
    checked_logits(
        get_peft_model(packed_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    )
