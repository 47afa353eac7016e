import copy
import pickle
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from peft.tuners.lora import Linear
from peft.utils import save_and_load
from safetensors.torch import load_file
from support import DATA, relative_error
from tiny_models import IDS, dense_twin, logits, packed_formats, tiny_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, TrainingArguments

import packweight as pw
from packweight.formats.synthetic import random_matrix
from packweight.integrations.peft import support_adapters
from packweight.tensor.low_rank import LowRankSum

pytestmark = [
    pytest.mark.usefixtures("exact"),
    pytest.mark.filterwarnings(
        "error:.*dense copy", "ignore:.*(save_embedding_layers|tie_word_embeddings|fan_in_fan_out|pin_memory|tied)"
    ),
]

FAMILIES = {"q4_0": {}, "nf4": {}, "int4": {}, "higgs4": {}, "exl2": {"bits": 4.5}}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = {
    "llama": {"target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"]},
    "gpt2": {"target_modules": ["c_attn", "c_fc"]},
    "qwen3_moe": {"target_modules": ["v_proj"], "target_parameters": STACKS},
    "gpt_oss": {"target_modules": ["v_proj"], "target_parameters": STACKS},
}


def lora(model_type, **changes):
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False, **TARGETS[model_type], **changes})


def packed_model(model_type, format="q8_0", **changes):
    return pw.quantize_model(tiny_model(model_type, **changes), format, **FAMILIES.get(format, {}))


def gradients(model):
    model(input_ids=IDS, labels=IDS).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("model_type", "format"), [*((name, "q8_0") for name in TARGETS), *(("qwen3_moe", name) for name in FAMILIES)]
)
def test_saved_adapter_gives_the_dense_model_the_same_logits_and_gradients(model_type, format, tmp_path):
    base = packed_model(model_type, format)
    twin, second = dense_twin(base), copy.deepcopy(base)
    model = get_peft_model(base, lora(model_type)).eval()
    model.save_pretrained(tmp_path)
    assert all("lora_" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert torch.equal(logits(PeftModel.from_pretrained(second, tmp_path)), logits(model))

    twin = PeftModel.from_pretrained(twin, tmp_path, is_trainable=True).eval()
    assert relative_error(logits(model), logits(twin)) < 1e-4
    got, expected = gradients(model), gradients(twin)
    assert got.keys() == expected.keys()
    assert max(relative_error(got[name], expected[name]) for name in got) < 1e-4


def test_saving_an_adapter_does_not_ask_the_hub_about_a_local_file(tmp_path, monkeypatch):
    asked = []
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("peft.utils.other.file_exists", lambda *args: asked.append(args))
    monkeypatch.chdir(DATA / "gguf/models")
    get_peft_model(pw.from_pretrained("llama.gguf"), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    assert not asked


def test_transformers_own_add_adapter():
    model = packed_model("qwen3_moe")
    twin = dense_twin(model)
    for each in (model, twin):
        torch.manual_seed(1)
        each.add_adapter(lora("qwen3_moe"))
    assert relative_error(logits(model), logits(twin)) < 1e-5


@pytest.mark.parametrize(
    "changes", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": IDS[0, :2].tolist()}]
)
def test_dora_and_fully_trained_modules(changes):
    if "modules_to_save" not in changes:  # the others read the whole weight
        warnings.filterwarnings("ignore", ".*dense copy")
    base = packed_model("llama")
    models = []
    for each in (dense_twin(base), base):
        torch.manual_seed(1)
        models.append(get_peft_model(each, lora("llama", target_modules=["q_proj"], **changes)))
    expected, got = map(gradients, models)
    assert got.keys() == expected.keys()
    assert max(relative_error(got[name], expected[name]) for name in got) < 1e-4


class FloatShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point():
            self.seen.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_adapters_stack_without_a_dense_weight_and_come_off_exactly(model_type):
    base = packed_model(model_type)
    before, models = logits(base), []
    for each in (dense_twin(base), base):
        torch.manual_seed(1)
        models.append(get_peft_model(each, lora(model_type), "first"))
        models[-1].add_adapter("second", lora(model_type, r=2))
        models[-1].base_model.set_adapter(["first", "second"])
    twin, model = models
    assert relative_error(logits(model), logits(twin)) < 1e-5

    shapes = [tuple(weight.shape) for weight in model.parameters() if isinstance(weight, pw.PackedTensor)]
    stacks = {(shape[0], *order) for shape in shapes if len(shape) == 3 for order in (shape[1:], shape[:0:-1])}
    saved = set()

    def note(tensor):
        if type(tensor) is torch.Tensor and tensor.is_floating_point():
            saved.add(tuple(tensor.shape))
        return tensor

    with FloatShapes() as made, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        gradients(model)
    assert made.seen and not made.seen & stacks
    assert saved and not saved & {*shapes, *stacks, *(stack[1:] for stack in stacks)}

    with model.disable_adapter():
        assert torch.equal(logits(model), before)
    assert torch.equal(logits(model.unload()), before)


def test_bfloat16_model_under_autocast():
    base = packed_model("qwen3_moe").to(torch.bfloat16)
    model = get_peft_model(base, lora("qwen3_moe"))
    expected = copy.deepcopy(gradients(model))
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        got = gradients(model)
    assert all(torch.cosine_similarity(got[name].flatten(), expected[name].flatten(), 0) > 0.95 for name in got)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    model = get_peft_model(packed_model("qwen3_moe"), lora("qwen3_moe")).train()
    expected = copy.deepcopy(gradients(model))
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    got = gradients(model)
    assert max(relative_error(got[name], expected[name]) for name in expected) < 1e-6


def test_trainer_lowers_the_loss_and_resumes(tmp_path):
    def train(**resume):
        torch.manual_seed(0)
        base = prepare_model_for_kbit_training(packed_model("qwen3_moe"))
        assert base.is_gradient_checkpointing
        model = get_peft_model(base, lora("qwen3_moe", init_lora_weights=True, task_type="CAUSAL_LM"))
        settings = TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, logging_steps=1, learning_rate=1e-2, use_cpu=True, disable_tqdm=True
        )
        trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])
        trainer.train(**resume)
        return model.eval(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model, losses = train()
    assert losses[-1] < losses[0]
    assert len(packed_formats(model)) == 8
    resumed, _ = train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert relative_error(logits(resumed), logits(model)) < 1e-5


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("model_type", TARGETS)
def test_merging_a_large_update_keeps_eight_bits(model_type, safe_merge):
    base = packed_model(model_type)
    formats, before = packed_formats(base), logits(base)
    model = get_peft_model(base, lora(model_type)).eval()
    adapted, merged = logits(model), model.merge_and_unload(safe_merge=safe_merge)
    assert packed_formats(merged) == formats
    assert relative_error(logits(merged), adapted) < 0.1 * relative_error(before, adapted)


@pytest.mark.parametrize("alpha", [0.001, 0.1])
@pytest.mark.parametrize("format", FAMILIES)
def test_merging_keeps_a_small_update_and_can_be_saved_or_undone(format, alpha, tmp_path):
    base = packed_model("qwen3_moe", format, norm_topk_prob=True)
    before, formats = logits(base), packed_formats(base)
    model = get_peft_model(base, lora("qwen3_moe", lora_alpha=alpha)).eval()
    adapted = logits(model)
    model.merge_adapter()
    assert relative_error(logits(model), adapted) < 0.15 * relative_error(before, adapted)
    assert packed_formats(copy.deepcopy(model).merge_and_unload()).keys() == formats.keys()
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "folder")
    paths = [tmp_path / "folder", tmp_path / ("merged.gguf" if format == "q4_0" else "merged")]
    pw.save(copy.deepcopy(model).merge_and_unload(), paths[1])
    for path in paths:  # EXL2's layout has all dense tensors in float16
        assert relative_error(logits(pw.from_pretrained(path)), logits(model)) < (1e-3 if format == "exl2" else 1e-5)
    model.unmerge_adapter()
    assert torch.equal(logits(model.unload()), before)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("changes", [{"use_dora": True}, {"trainable_token_indices": IDS[0, :2].tolist()}])
def test_merging_keeps_other_kinds_of_update(changes, safe_merge):
    base = packed_model("llama", "q4_0")
    before = logits(base)
    if "use_dora" in changes:
        warnings.filterwarnings("ignore", ".*dense copy")  # its norms need one
    model = get_peft_model(base, lora("llama", target_modules=["v_proj"], lora_alpha=0.01, **changes)).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data *= 1.05
    adapted = logits(model)
    assert relative_error(logits(model.merge_and_unload(safe_merge=safe_merge)), adapted) < 0.15 * relative_error(
        before, adapted
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_trained_tokens_act_and_learn_as_on_a_dense_table(model_type):
    base, results = packed_model(model_type, tie_word_embeddings=True), []
    for each in (dense_twin(base), base):
        torch.manual_seed(0)
        model = get_peft_model(each, lora("llama", target_modules=["v_proj"], trainable_token_indices=[0, 9, 5]))
        (rows,) = (weight for name, weight in model.named_parameters() if "tokens_delta" in name)
        rows.data *= -1
        ids = torch.tensor([[0, 5, 7, 9, 5, 0, 3]])
        (output := model(input_ids=ids, labels=ids)).loss.backward()
        results.append((output.logits, rows.grad))
    assert all(relative_error(ours, theirs) < 1e-5 for theirs, ours in zip(*results, strict=True))


def test_tied_layers_unmerge_exactly():
    model = get_peft_model(packed_model("llama", tie_word_embeddings=True), lora("llama"))
    before = logits(model)
    for _ in range(2):
        model.merge_adapter()
        assert not torch.equal(logits(model), before)
        model.unmerge_adapter()
        assert torch.equal(logits(model), before)


def single_layer(weight, **changes):
    model = nn.Sequential(nn.Linear(weight.shape[1], weight.shape[0]))
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    support_adapters(model)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["0"], init_lora_weights=False, **changes))


def test_a_format_that_is_only_read_merges_too():
    model, x = single_layer(pw.PackedTensor([random_matrix("iq1_m", (16, 256))])), torch.randn(3, 256)
    adapted = model(x)
    assert relative_error(model.merge_and_unload()(x), adapted) < 0.01


def test_a_broken_adapter_does_not_merge_and_nothing_changes():
    model, x = single_layer(pw.quantize(torch.randn(16, 256), "nf4"), lora_bias=True), torch.randn(3, 256)
    with model.disable_adapter():
        before = model(x)
    model.base_model.model[0].lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(pw.PackweightError, match="NaN"):
        model.merge_adapter()
    assert torch.equal(model.unload()(x), before)


def test_pefts_own_classes_are_left_alone_and_ours_pickle():
    stock = [vars(each).copy() for each in (Linear, PeftModel, save_and_load)]
    model, dense = (get_peft_model(each, lora("llama")) for each in (packed_model("llama"), tiny_model("llama")))
    assert [vars(each) for each in (Linear, PeftModel, save_and_load)] == stock
    assert type(dense.model.lm_head) is Linear is not type(model.model.lm_head)
    twin = pickle.loads(pickle.dumps(model))
    assert type(twin.model.lm_head) is type(model.model.lm_head) and torch.equal(logits(twin), logits(model))


class OwnExperts(nn.Module):
    def __init__(self, stack, matrix):
        super().__init__()
        self.stack, self.matrix = nn.Parameter(stack), nn.Parameter(matrix)

    def forward(self, x):
        x = nn.functional.linear(x, self.matrix)
        if isinstance(self.stack, pw.PackedTensor | LowRankSum):
            return pw.grouped_linear(x, self.stack, torch.tensor([2, 3]))
        return torch.cat([x[:2] @ self.stack[0].T, x[2:] @ self.stack[1].T])


def test_target_parameters_of_a_plain_module():
    weights = [pw.quantize(torch.randn(shape) / 6, "nf4") for shape in ((2, 32, 32), (32, 64))]
    x, results = torch.randn(5, 64), []
    for values in (weights, [weight.dequantize() for weight in weights]):
        model = nn.Sequential(OwnExperts(*values))
        support_adapters(model)
        torch.manual_seed(1)
        config = LoraConfig(r=2, target_modules=[], target_parameters=["stack", "matrix"], init_lora_weights=False)
        model = get_peft_model(model, config)
        y = model(x)
        results.append((y, *torch.autograd.grad(y.square().sum(), [w for w in model.parameters() if w.requires_grad])))
    assert len(results[0]) == 5
    assert max(map(relative_error, *results)) < 1e-5
