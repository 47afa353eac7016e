import copy
import shutil
from dataclasses import replace

import pytest
import torch
from folders import edit_json, file_bytes
from support import DATA, relative_error
from tiny_models import packed_formats, tiny_model

import packweight as pw
from packweight.checkpoints.gguf.importance import read_importance
from packweight.checkpoints.source import open_checkpoint
from packweight.formats.decode import decode
from packweight.formats.feedback import Moments
from packweight.formats.format import Choice
from packweight.formats.registry import FORMATS
from packweight.quantizer import inventory
from packweight.quantizer.calibration import distillation, moments, shrinkage
from packweight.quantizer.calibration.calibrator import calibrating_model
from packweight.quantizer.calibration.request import Request
from packweight.quantizer.convert import quantize_checkpoint
from packweight.quantizer.encoding import encoded
from packweight.quantizer.losses import measured_losses
from packweight.quantizer.output_feedback import OutputFeedback
from packweight.quantizer.plan import make_plan
from packweight.quantizer.recipes import parse_recipe
from packweight.quantizer.size import block_bits_per_weight

TEXT, OTHER_TEXT = torch.randint(3, 96, (2, 20, 32), generator=torch.Generator().manual_seed(0))
SHORT = {"max_position_embeddings": 32}
FEW = {"calibration_tokens": 512}

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets no tokenizer|already quantized|another type)")


@torch.no_grad()
def divergence(model, reference):
    with pw.precision("exact"):
        got, expected = (each(OTHER_TEXT).logits.double().log_softmax(-1) for each in (model, reference))
    return float((expected.exp() * (expected - got)).sum(-1).mean())


def saved(folder, model_type="llama", **changes):
    model = tiny_model(model_type, **SHORT | changes)
    model.save_pretrained(folder / "source")
    return model


@pytest.mark.parametrize(
    ("model_type", "format"),
    [("llama", "q4_0"), ("llama", "exl2"), ("gpt2", "higgs3"), ("qwen2_moe", "iq4_nl"), ("gpt_oss", "higgs3")],
)
def test_calibration_brings_a_live_model_closer_on_other_text(model_type, format):
    model, ids = tiny_model(model_type, **SHORT).train(), torch.randint(3, 96, (68, 32))
    plain, calibrated = (
        pw.quantize_model(copy.deepcopy(model), format, skip="lm_head", calibration=text) for text in (None, ids)
    )
    assert calibrated.training
    assert all(parameter.grad is None for parameter in calibrated.parameters())
    assert divergence(calibrated.eval(), model.eval()) < 0.85 * divergence(plain.eval(), model)


@pytest.mark.parametrize(
    ("model_type", "format", "output"),
    [("llama", "higgs3", "x"), ("gpt2", "q4_0", "x.gguf"), ("granitemoe", "q4_0", "x.gguf"), ("mixtral", "exl2", "x")],
)
@pytest.mark.filterwarnings("ignore:.*layers dense")
def test_sampled_text_brings_a_checkpoint_closer(model_type, format, output, tmp_path):
    model, losses = saved(tmp_path, model_type), []
    for options in ({}, {"calibration": "self", **FEW}):
        quantize_checkpoint(tmp_path / "source", tmp_path / output, format, force=True, **options)
        losses.append(divergence(pw.from_pretrained(tmp_path / output), model))
    assert losses[1] < 0.9 * losses[0]
    assert {path.name for path in tmp_path.iterdir()} == {"source", output}


def test_moments_are_those_of_the_inputs_and_shared_with_them(monkeypatch):
    monkeypatch.setattr(moments, "_BATCH_TOKENS", 200)
    monkeypatch.setattr(shrinkage, "_SHRINKAGE", 0)
    monkeypatch.setattr(moments, "_token_weights", lambda input, _: torch.ones(len(input["values"])))
    model, seen = tiny_model("llama", intermediate_size=800, **SHORT), []
    layer = "model.layers.0.mlp.{}_proj.weight"
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0].detach()[0]))
    with calibrating_model(model, Request.of(TEXT), None) as calibrator:
        assert calibrator.moments(layer.format("gate")) is calibrator.moments(layer.format("up"))
        spans = calibrator.moments(layer.format("down")).spans
        for span, inputs in zip(spans, torch.cat(seen).bfloat16().float().split(512, dim=1), strict=True):
            assert relative_error(span, inputs.T @ inputs) < 1e-5


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_the_moments_predict_what_a_format_costs_each_weight(model_type, tied):
    model, choice = (
        tiny_model(model_type, num_hidden_layers=2, tie_word_embeddings=tied, **SHORT),
        Choice(FORMATS["q4_0"], {}),
    )
    plan = make_plan(inventory.of_model(model, choice.format), parse_recipe("q4_0"), {})
    with calibrating_model(model, Request.of(TEXT), None) as calibrator:
        for name, weight in plan.inventory.weights.items():
            # Tokens are taken as independent, which they are not where random attention averages them all.
            if ".0." in name or "self_attn" in name:
                continue
            values, changed = model.get_parameter(name).detach(), copy.deepcopy(model)
            (loss,) = measured_losses(weight, values, [choice], 4.5, calibrator)
            ((_, packed),) = encoded([(name, values)], replace(plan, choices={name: choice}), calibrator)
            changed.get_parameter(name).data = packed.dequantize()
            assert 0.5 < loss / (2 * TEXT.numel()) / divergence(changed, model) < 1.6, name


def test_a_huge_input_that_matters_is_preserved_and_costs_the_others_little():
    """As at an attention sink, one token has a few inputs that are hundreds of times the usual size."""
    x, weight = torch.randn(2048, 32) @ torch.randn(32, 256) / 6 + torch.randn(2048, 256) / 3, torch.randn(32, 256)
    sink = torch.randn(256).index_fill(0, torch.tensor([3, 90, 91, 200]), 2000.0)

    def errors(rows):
        gradient = {"name": "w", "squares": torch.ones(len(rows)), "outputs": torch.ones(1, 32, 1, 1)}
        seen = {
            "values": rows.clone(),
            "is_common": False,
            "counts": torch.tensor([len(rows)]),
            "importance": {"squares": torch.ones(1, 256), "counts": torch.ones(1)},
        }
        entry = moments._entry([seen | {"gradients": [gradient]}], None, 1, torch.device("cpu"))
        error = pw.quantize(weight, "q4_k", calibration=moments.input_moments(entry)).dequantize() - weight
        return (error @ sink).norm(), (error @ x.T).norm()

    (unseen, usual), (seen, disturbed) = errors(x), errors(torch.cat([x, sink.expand(8, -1)]))
    assert seen < 0.25 * unseen
    assert disturbed < 1.3 * usual


def test_shrinking_keeps_the_strong_factors_and_so_beats_shrinking_to_the_diagonal(monkeypatch):
    x = torch.randn(4300, 4) @ torch.randn(4, 256) + torch.randn(4300, 256)
    seen, unseen, weight = x[:300].T @ x[:300], x[300:], torch.randn(64, 256)

    def loss():
        calibration = Moments(shrinkage.shrunk(seen, seen.diagonal(), 300, 256))
        return (unseen @ (pw.quantize(weight, "q4_0", calibration=calibration).dequantize() - weight).T).square().sum()

    with_factors = loss()
    monkeypatch.setattr(shrinkage, "_MOST_FACTORS", 0)
    assert with_factors < 0.95 * loss()


@pytest.mark.parametrize("name", ["q4_0", "higgs3", "w4a16", "exl2"])
def test_rows_make_up_for_the_errors_of_those_that_matter_more(name):
    weight, gradients = torch.randn(200, 256), torch.randn(1000, 8) @ torch.randn(8, 200) + 1.5 * torch.randn(1000, 200)
    spans = torch.nn.functional.pad(gradients, (0, 56)).view(-1, 2, 128).transpose(0, 1)
    feedback, format = OutputFeedback(spans.mT @ spans, weight), FORMATS[name]
    matrices = format.encode(weight), feedback.round(format.row_encoder(weight, {}))
    assert matrices[0].layout == matrices[1].layout
    plain, related = (decode(matrix) - weight for matrix in matrices)
    loss = (gradients @ related).square().sum()
    assert loss < 0.5 * (gradients @ plain).square().sum()
    assert 0.6 < feedback.costs() @ plain.square().sum(dim=1) / loss < 1.6


def test_the_embedding_and_the_head_get_the_bits_that_they_need():
    model = tiny_model("llama", hidden_size=256, intermediate_size=256, **SHORT)
    model.model.layers[0].mlp.down_proj.weight.data *= 100  # which drowns the embedding's own share of the stream
    coarse, fine = (
        packed_formats(pw.quantize_model(copy.deepcopy(model), "gguf", bits=bits, **FEW)) for bits in (2.5, 7)
    )
    assert coarse["lm_head.weight"] not in ("q6_k", "q8_0")
    assert fine["lm_head.weight"] in ("q6_k", "q8_0")


@pytest.mark.parametrize(("model_type", "format"), [("gpt2", "higgs2"), ("mixtral", "higgs2"), ("llama", "exl2")])
def test_distilling_brings_a_live_model_closer_still(model_type, format):
    model, ids = tiny_model(model_type, **SHORT), torch.randint(3, 96, (40, 32))
    options = {"calibration": ids} | ({"bits": 3} if format == "exl2" else {})
    copies = [copy.deepcopy(model) for _ in range(2)]
    with torch.inference_mode():
        normal, best = (
            pw.quantize_model(each, format, effort=effort, **options)
            for each, effort in zip(copies, ("normal", "best"), strict=True)
        )
    assert all(parameter.grad is None for parameter in best.parameters())
    assert divergence(best, model) < 0.98 * divergence(normal, model)


def test_a_distilled_file_is_closer_and_an_interrupted_run_writes_it_too(tmp_path):
    model = saved(tmp_path, hidden_size=256, intermediate_size=256)
    steps = []

    def run(name, effort, stop=None):
        def report(stage, done, total):
            steps.extend([done] * (stage == "distilling"))
            if stage == "distilling" and done == stop:
                raise KeyboardInterrupt

        options = {"calibration": TEXT, "statistics": tmp_path / "kept", "effort": effort, "report": report}
        return quantize_checkpoint(tmp_path / "source", tmp_path / name, "iq2_xs", **options)

    normal, best = run("normal.gguf", "normal"), run("best.gguf", "best")
    assert divergence(pw.from_pretrained(best), model) < 0.98 * divergence(pw.from_pretrained(normal), model)
    with pytest.raises(KeyboardInterrupt):
        run("resumed.gguf", "best", stop=9)
    steps.clear()
    assert file_bytes(run("resumed.gguf", "best")) == file_bytes(best)
    assert steps[0] == 9


def test_gains_that_do_harm_are_dropped(monkeypatch):
    monkeypatch.setattr(distillation, "_RATE", 100)
    model = tiny_model("llama", **SHORT)
    normal, best = (
        pw.quantize_model(copy.deepcopy(model), "higgs2", calibration=TEXT, effort=effort)
        for effort in ("normal", "best")
    )
    assert divergence(best, normal) == 0


@pytest.mark.parametrize(("format", "bits"), [("gguf", 4.9), ("higgs", 6.6), ("exl2", 4.25)])
@pytest.mark.filterwarnings("error:.*layers dense", "ignore:.*only packweight reads")
def test_the_budget_goes_to_the_layers_that_matter(format, bits, tmp_path):
    model = tiny_model("llama", hidden_size=256, intermediate_size=256, **SHORT)
    block = model.model.layers[0]
    block.mlp.down_proj.weight.data *= 1e-3
    with torch.inference_mode():
        pw.quantize_model(model, format, bits=bits, **FEW)
    attention, mlp = (
        [layer.weight for layer in part.children() if hasattr(layer, "weight")] for part in (block.self_attn, block.mlp)
    )
    assert min(weight.nbytes for weight in attention) > max(weight.nbytes for weight in mlp)
    pw.save(model, path := tmp_path / f"x.{format}")
    assert bits - 0.3 < block_bits_per_weight(open_checkpoint(path).tensors) <= bits


@pytest.mark.parametrize(("format", "bits"), [("gguf", 5.5), ("higgs", 5.5), ("exl2", 4.5)])
def test_the_experts_of_a_checkpoint_keep_to_the_budget(format, bits, tmp_path, recwarn):
    model = saved(tmp_path, "qwen3_moe", moe_intermediate_size=64, norm_topk_prob=True)
    path = quantize_checkpoint(tmp_path / "source", tmp_path / f"x.{format}", format, bits=bits, **FEW)
    assert bits - 0.5 < block_bits_per_weight(open_checkpoint(path).tensors) <= bits
    assert divergence(pw.from_pretrained(path), model) < 0.02
    assert any("only packweight reads" in str(warning.message) for warning in recwarn) == (format == "higgs")


def test_layers_that_cannot_be_small_leave_less_to_the_others():
    model = torch.nn.Sequential(torch.nn.Linear(96, 88), torch.nn.Linear(256, 8))  # 4.5 bits at least, and 2.06
    pw.quantize_model(model, "gguf", bits=4.03, calibration="none")
    assert packed_formats(model) == {"0.weight": "iq4_nl", "1.weight": "iq2_xxs"}


@pytest.mark.parametrize("size", [0, 1000])
def test_the_least_size_that_a_refusal_names_is_enough(size, tmp_path):
    saved(tmp_path, vocab_size=4000)
    arguments = tmp_path / "source", tmp_path / "x.gguf", "gguf"
    with pytest.raises(pw.PackweightError, match="takes at least") as raised:
        quantize_checkpoint(*arguments, size=size, calibration="none")
    least = round(1e6 * float(str(raised.value).split()[5]))
    assert least - 20_000 < quantize_checkpoint(*arguments, size=least, calibration="none").stat().st_size <= least


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.filterwarnings("ignore:.*already packed")
def test_a_model_that_was_made_in_inference_mode_calibrates(is_packed):
    model = tiny_model("llama", tie_word_embeddings=True, **SHORT)
    model = pw.quantize_model(model, "q8_0") if is_packed else model
    with torch.inference_mode():
        twin = copy.deepcopy(model)
    for each in (model, twin):
        pw.quantize_model(each, "higgs3", calibration=TEXT, calibration_tokens=64)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert divergence(twin, model) == 0


def test_distilling_leaves_the_norms_that_are_skipped():
    model = tiny_model("llama", **SHORT)
    pw.quantize_model(model, "higgs2", skip="model.norm", calibration=TEXT, effort="best")
    assert model.model.norm.weight.eq(1).all()
    assert not model.model.layers[0].input_layernorm.weight.eq(1).all()


@pytest.mark.filterwarnings("ignore:.*layers dense")
def test_statistics_of_weights_that_hold_multipliers_are_kept_apart(tmp_path):
    source, kept = DATA / "gguf" / "converted" / "falcon_h1.gguf", tmp_path / "kept"
    for output, format in (("x.gguf", "q8_0"), ("x", "higgs4")):
        quantize_checkpoint(
            source, tmp_path / output, format, calibration=TEXT[:1] % 48, calibration_tokens=32, statistics=kept
        )
    assert len(list(kept.glob("*/moments.pt"))) == 2


@pytest.mark.filterwarnings("ignore:.*layers dense")
def test_calibration_leaves_the_dtype_of_what_stays_dense(tmp_path):
    saved(tmp_path).bfloat16().save_pretrained(tmp_path / "source")
    source = quantize_checkpoint(tmp_path / "source", tmp_path / "source.gguf", "q8_0")
    output = quantize_checkpoint(source, tmp_path / "x", "higgs4", calibration=TEXT[:1], calibration_tokens=32)
    assert open_checkpoint(output).tensors["model.embed_tokens.weight"].format == "bf16"


def test_a_module_that_reads_no_text_shares_its_budget_by_size():
    model = torch.nn.Sequential(torch.nn.Linear(256, 8), torch.nn.Linear(256, 512))
    with pytest.warns(UserWarning, match="all layers count alike"):
        pw.quantize_model(model, "gguf", bits=4.6)
    assert packed_formats(model) == {"0.weight": "q8_0", "1.weight": "q4_k"}


@pytest.mark.parametrize(("format", "output"), [("gguf", "x.gguf"), ("exl2", "x")])
def test_an_interrupted_run_resumes_and_writes_the_same_bytes(format, output, tmp_path, monkeypatch):
    monkeypatch.setattr(moments, "_BATCH_TOKENS", 64)
    saved(tmp_path)
    steps = []

    def run(stop=None):
        def report(stage, done, total):
            steps.append((stage, done))
            if stop and stage.startswith(stop) and done > 0.6 * total:
                raise KeyboardInterrupt

        steps.clear()
        options = {"bits": 5.5, "calibration_tokens": 128, "report": report}
        return quantize_checkpoint(tmp_path / "source", tmp_path / output, format, **options)

    expected = file_bytes(run())
    (tmp_path / output).rename(tmp_path / "first")
    finished = set()
    for stage in ("making", "sampling", "calibrating", "choosing", "quantizing"):
        with pytest.raises(KeyboardInterrupt):
            run(stage)
        assert not (tmp_path / output).exists()
        assert not finished & {"sampling text", "calibrating"} & set(dict(steps))
        finished |= set(dict(steps)) - {steps[-1][0]}
    monkeypatch.setattr("packweight.quantizer.losses._relative_error", lambda *_: pytest.fail("measured again"))
    assert file_bytes(run()) == expected
    assert {path.name for path in tmp_path.iterdir()} == {"source", "first", output}


def test_kept_statistics_serve_another_format_but_no_other_model_or_seed(tmp_path):
    saved(tmp_path)

    def measures(format, **options):
        stages = set()
        options |= {"statistics": tmp_path / "kept", "force": True, "report": lambda stage, *_: stages.add(stage)}
        quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", format, calibration="self", **FEW, **options)
        return "calibrating" in stages

    assert measures("q4_0")
    assert not measures("q5_0")
    assert measures("q5_0", seed=1)
    shutil.rmtree(tmp_path / "source")
    saved(tmp_path)
    assert measures("q5_0")


def test_statistics_follow_the_columns_that_gguf_moves(tmp_path):
    source, name, seen = DATA / "gguf/converted/qwen35.gguf", "model.layers.0.linear_attn.out_proj", []
    model = pw.dequantize_model(pw.from_pretrained(source))
    with model.get_submodule(name).register_forward_hook(lambda _, x, y: seen.extend([x[0], y])), torch.no_grad():
        model(OTHER_TEXT % model.config.vocab_size)
    errors = []
    for options in ({}, {"calibration": TEXT % model.config.vocab_size}):
        path = quantize_checkpoint(source, tmp_path / "x.gguf", "q4_0", force=True, **options)
        weight = pw.from_pretrained(path).get_submodule(name).weight
        errors.append(relative_error(seen[0] @ weight.dequantize().T, seen[1]))
    assert errors[1] < errors[0]  # with the statistics in the wrong order, feedback does harm


def test_the_importance_matrix_has_the_entries_of_llama_imatrix(tmp_path):
    source, written = DATA / "gguf/models/mixtral.gguf", tmp_path / "imatrix.gguf"
    options = {"calibration": "self", "calibration_tokens": 64, "save_imatrix": written}
    quantize_checkpoint(source, tmp_path / "x.gguf", "q4_0", **options)
    ours, theirs = read_importance(written), read_importance(DATA / "gguf/imatrix/mixtral.imatrix.gguf")
    assert ours.keys() == {name for name in theirs if "gate_inp" not in name}
    for name, values in ours.items():
        assert values.shape == theirs[name].shape
        assert 0.5 < values.mean() / theirs[name].mean() < 2


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("gguf", {}, "needs bits"),
        ("gguf", {"bits": 3.0}, "at least 4.5 bits"),
        ("higgs", {"bits": float("nan")}, "takes bits from"),
        ("nf4", {"calibration": "self"}, "takes no calibration"),
        ("q4_0", {"calibration": "Some words. " * 99}, "needs tokenizer="),
        ("q4_0", {"calibration": "missing.txt"}, "cannot read"),
        ("q4_0", {"calibration": TEXT + 90}, "outside the model's vocabulary"),
        ("q4_0", {"calibration": TEXT[0, :5]}, "only 5 tokens"),
        ("q4_0", {"calibration": TEXT.float()}, "is text"),
        ("q4_0", {"calibration_tokens": 100}, "needs a calibration"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(format, options, message):
    model = tiny_model("llama", **SHORT)
    with pytest.raises(pw.PackweightError, match=message):
        pw.quantize_model(model, format, **options)
    assert not packed_formats(model)


def test_statistics_are_not_reused_after_the_config_beside_a_file_has_changed(tmp_path):
    saved(tmp_path)

    def written(name, **options):
        source = tmp_path / "source/model.safetensors"
        return file_bytes(quantize_checkpoint(source, tmp_path / name, "q4_0", calibration=TEXT, **options))

    written("old.gguf", statistics=tmp_path / "kept")
    edit_json(tmp_path / "source/config.json", rms_norm_eps=0.5)
    assert written("reused.gguf", statistics=tmp_path / "kept") == written("fresh.gguf")


@pytest.mark.parametrize(("format", "output"), [("q4_0", "x.gguf"), ("exl2", "x")])
def test_an_interrupted_run_leaves_nothing_in_the_way_and_a_second_one_is_refused(format, output, tmp_path):
    saved(tmp_path)
    options = {"calibration": TEXT, "statistics": tmp_path / "x/kept", "save_imatrix": tmp_path / "imatrix.gguf"}

    def interrupt(stage, done, total):
        if stage == "quantizing" and done > total / 2:
            with pytest.raises(pw.PackweightError, match="another run is calibrating"):
                quantize_checkpoint(
                    tmp_path / "source", tmp_path / "y.gguf", "q5_0", **options | {"save_imatrix": None}
                )
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(tmp_path / "source", tmp_path / output, format, report=interrupt, **options)
    packed = set(options["statistics"].glob("*/packed.*"))
    quantize_checkpoint(tmp_path / "source", tmp_path / output, format, dry_run=True, **options)
    assert packed == set(options["statistics"].glob("*/packed.*")) != set()
    quantize_checkpoint(tmp_path / "source", tmp_path / output, format, **options)
    assert not list(options["statistics"].glob("*/packed.*"))
    assert read_importance(tmp_path / "imatrix.gguf")
    assert packed_formats(pw.from_pretrained(tmp_path / output))
