import copy
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from tensor_support import KINDS, assert_holds, random_weight
from torch import nn

import packweight as pw
from packweight.tensor import packed

pytestmark = pytest.mark.filterwarnings("error:.*dense copy")
every_kind = pytest.mark.parametrize("kind", KINDS)


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


@every_kind
def test_casts_change_only_the_label(kind):
    weight, dense = random_weight(kind)
    layer = layer_of(weight).half()
    casts = [layer.weight, weight.half(), weight.to("cpu", torch.float16), weight.type(torch.float16)]
    for cast in [*casts, weight.type_as(dense.half()), weight.double().half()]:
        assert cast.dtype == cast.dequantize().dtype == torch.float16
        assert (cast.data_ptr(), cast.nbytes) == (weight.data_ptr(), weight.nbytes)
        assert_holds(cast, dense)
    assert isinstance(layer.weight, nn.Parameter)
    assert layer(torch.randn(2, 256).to(layer.weight.dtype)).dtype == torch.float16
    assert type(dense.to(layer.weight)) is type(dense.type_as(layer.weight)) is torch.Tensor


@every_kind
def test_a_move_takes_the_bytes_along_and_tiles_them(kind):
    weight, _ = random_weight(kind, tiled=False)
    assert weight.to("cpu") is weight
    layer = layer_of(weight).to("meta")
    assert layer.weight.is_meta and layer.weight.nbytes == weight.nbytes
    assert all(part.rows.is_meta and part.layout.tiled for part in layer.weight.parts)
    assert layer(torch.empty(2, 256, device="meta")).shape == (2, 40)
    with pytest.raises(pw.PackweightError, match="no values"):
        layer.cpu()


@every_kind
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w)), saved_and_loaded]
)
def test_copies(kind, duplicate):
    weight, dense = random_weight(kind)
    assert_holds(duplicate(weight), dense)
    assert_holds(duplicate(weight.t()), dense.t())
    assert_holds(duplicate(weight.view(40, 4, 8, 8)), dense.view(40, 4, 8, 8))
    parameter = duplicate(nn.Parameter(weight.bfloat16()))
    assert isinstance(parameter, nn.Parameter) and parameter.dtype == torch.bfloat16


def test_a_module_can_be_cast_while_graphs_and_views_are_alive():
    layer, x = layer_of(random_weight("q4_k")[0]), torch.randn(2, 256, requires_grad=True)
    convolution = nn.Conv1d(256, 40, 1)
    convolution.weight = nn.Parameter(layer.weight[..., None])
    alive = layer(x), convolution(x.T), layer.weight.t(), layer.weight.chunk(2)
    assert layer.half().weight.dtype == convolution.half().weight.dtype == torch.float16
    (alive[0].sum() + alive[1].sum()).backward()


def test_deepcopy_keeps_ties_and_shares_nothing():
    weight, dense = random_weight("nf4")
    model = nn.Sequential(layer_of(weight), layer_of(weight))
    model[1].weight = model[0].weight
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight and twin[0].weight.data_ptr() != weight.data_ptr()
    twin[0].weight.copy_(random_weight("q8_0")[0])
    assert_holds(model[0].weight, dense)


def test_a_saved_slice_holds_only_its_own_bytes():
    weight, _ = random_weight("q8_0", (1600, 256))
    assert len(pickle.dumps(weight[:16])) < weight.nbytes / 50


def test_a_new_process_loads_weights_only_once_the_class_is_imported(tmp_path):
    torch.save({"w": random_weight("nf4")[0]}, tmp_path / "state.pt")
    script = "import torch; from packweight import PackedTensor; print(torch.load('state.pt', weights_only=True))"
    assert b"PackedTensor(nf4" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)


@pytest.mark.parametrize("section", ["order", "runs"])
def test_damaged_tables_are_refused_on_loading(section):
    weight, _ = random_weight("exl2")
    weight.parts[0].section(section)[0] = 1 << 20
    with pytest.raises(pw.PackweightError, match="damaged"):
        saved_and_loaded(weight)


@every_kind
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(kind, assign):
    weight, dense = random_weight(kind)
    target = layer_of(random_weight("q8_0", seed=1)[0]).to("meta").to_empty(device="cpu")
    target.load_state_dict(saved_and_loaded(layer_of(weight).state_dict(), map_location="cpu"), assign=assign)
    assert_holds(target.weight, dense)
    assert isinstance(target.weight, nn.Parameter) and target.weight.format == weight.format


@every_kind
def test_assigning_data_moves_the_bytes(kind):
    weight, dense = random_weight(kind)
    parameter = nn.Parameter(random_weight("q8_0", (8, 32))[0])
    parameter.data = weight.half()
    assert (parameter.dtype, parameter.shape) == (torch.float16, weight.shape)
    assert_holds(parameter, dense)


def test_a_dense_parameter_that_was_given_packed_data_raises():
    parameter = nn.Parameter(torch.zeros(40, 256))
    parameter.data = random_weight("q4_k")[0]
    for use in (lambda: parameter + 1, lambda: F.linear(torch.ones(2, 256), parameter)):
        with pytest.raises(RuntimeError, match="Could not run"):
            use()


def test_it_never_requires_a_gradient():
    layer = layer_of(random_weight("q4_k")[0]).requires_grad_(True)
    layer.weight.requires_grad = True
    assert not layer.weight.requires_grad
    assert not layer(torch.randn(2, 256)).requires_grad


@every_kind
def test_pinning_reaches_every_byte(kind, monkeypatch):
    pinned = []
    pin, is_pinned = torch.Tensor.pin_memory, torch.Tensor.is_pinned
    # Only an accelerator's driver can pin memory, so plain tensors pretend.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda data: pinned.append(data.clone()) or pinned[-1])
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda data: any(data is other for other in pinned))
    weight, dense = random_weight(kind)
    result = pin(weight)
    assert is_pinned(result) and not is_pinned(weight)
    assert sum(data.nbytes for data in pinned) == weight.nbytes
    assert_holds(result, dense)


@pytest.mark.gpu
@every_kind
def test_pinned_round_trip_through_the_gpu(kind):
    weight, dense = random_weight(kind, tiled=False)
    parameter = nn.Parameter(weight.pin_memory())
    assert parameter.is_pinned()
    parameter.data = parameter.data.to("cuda", non_blocking=True)
    parameter.data.record_stream(torch.cuda.current_stream())
    assert parameter.is_cuda and all(part.rows.is_cuda for part in parameter.parts)
    assert_holds(parameter.cpu(), dense)


def test_shared_memory():
    assert layer_of(random_weight("nf4")[0]).share_memory().weight.is_shared()


@every_kind
def test_accelerate_offloads_tied_weights(kind):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(*(layer_of(random_weight(kind, (256, 256), seed=seed)[0]) for seed in range(4)))
    model[2].weight, model[3].weight = model[0].weight, model[1].weight
    x = torch.randn(2, 256)
    expected = model(x)
    accelerate.cpu_offload(model, execution_device="cpu")
    assert all(weight.is_meta for weight in model.parameters())
    for _ in range(2):
        assert torch.equal(model(x), expected)


def test_accelerate_tells_tied_weights_apart():
    hooks = pytest.importorskip("accelerate.hooks")
    model = nn.Sequential(*(layer_of(random_weight("q8_0", (256, 256), seed=seed)[0]) for seed in range(2)))
    x, state = torch.randn(2, 256), model.state_dict()
    expected = model(x)
    tied = {weight.data_ptr(): {} for weight in state.values()}
    assert len(tied) == 2
    hooks.attach_align_device_hook(model, "cpu", offload=True, weights_map=state, tied_params_map=tied)
    assert torch.equal(model(x), expected)


def test_accelerate_can_remake_a_parameter():
    accelerate = pytest.importorskip("accelerate")
    with accelerate.init_empty_weights():
        layer = layer_of(random_weight("q4_k")[0])
    assert isinstance(layer.weight, pw.PackedTensor) and isinstance(layer.weight, nn.Parameter) and layer.weight.is_meta


@pytest.mark.parametrize("inference", [False, True])
def test_other_reads_use_a_dense_copy_and_warn_once(monkeypatch, inference):
    monkeypatch.setattr(packed, "_warned", set())
    weight, dense = random_weight("q4_k")
    with torch.inference_mode(inference):
        for read in (lambda w: w * 2, lambda w: w[:, 3:9], lambda w: w.sum(dim=1), lambda w: dense.clone().copy_(w)):
            with pytest.warns(UserWarning, match="dense copy") as record:
                results = read(weight), read(weight)
            assert len(record) == 1 and record[0].filename == __file__
            torch.testing.assert_close(results[1], read(dense))


def test_factories_do_not_decode():
    weight = random_weight("q4_k")[0].half()
    assert torch.equal(torch.zeros_like(weight), torch.zeros(40, 256, dtype=torch.float16))
    for ones in (weight.new_ones(3), weight.new_tensor([1, 1, 1]), weight.new([1, 1, 1])):
        torch.testing.assert_close(ones, torch.ones(3, dtype=torch.float16))


def test_the_memory_is_never_handed_out_as_dense(tmp_path):
    weight, _ = random_weight("q4_k")
    with pytest.raises(pw.PackweightError, match="dequantize"):
        weight.numpy()
    with pytest.raises(pw.PackweightError, match=r"packweight\.save"):
        safetensors.torch.save_file({"w": weight}, tmp_path / "w.safetensors")


def test_a_packed_bias_leaves_the_weight_packed():
    (weight, _), (bias, dense_bias) = random_weight("q4_k"), random_weight("q8_0", (2, 32), viewed_as=(40,))
    torch.testing.assert_close(F.linear(torch.zeros(1, 256), weight, bias)[0], dense_bias)


def test_a_bare_import_lets_a_new_process_load_weights_only(tmp_path):
    torch.save(random_weight("q4_k")[0], tmp_path / "x.pt")
    script = "import sys, torch, packweight; print(torch.load(sys.argv[1], weights_only=True).format)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "x.pt"], text=True) == "q4_k\n"
