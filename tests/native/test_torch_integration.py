"""PyTorch's tracing, autograd and modules, and tensors as people pass them."""

import copy
import io
import pickle
import subprocess

import pytest
import torch
from torch._inductor import config as inductor

import narrowmm as nm
from checks import assert_rows_close, assert_same_bits, capture
from narrowmm._native import library as _library
from narrowmm._native.call import describe
from oracle import layer as oracle

E, H, I, T = 4, 128, 64, 6  # noqa: E741
FORMATS = ["bf16", "fp8", "fp8_block", "mxfp4", "nvfp4", "int4"]


def randn(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def weights(format, *shape, device="cpu"):
    w = randn(*shape, device=device) / 8
    return w if format == "bf16" else nm.quantize(w, format)


def experts(format, device="cpu"):
    return [weights(format, *shape, device=device) for shape in [(E, I, H), (E, I, H), (E, H, I)]]


def make_layer(format, device="cpu", **options):
    routing = nm.Routing("deepseek_v3", top_k=2, bias=torch.rand(E, device=device), scale=2.5)
    return nm.MoE(
        *experts(format, device),
        routing=routing,
        router=randn(E, H, device=device),
        down_bias=torch.randn(E, H, device=device),
        activation=nm.Activation(limit=torch.rand(E, device=device) + 1),
        **options,
    )


def addresses(module):
    return {name: buffer.data_ptr() for name, buffer in module.named_buffers()}


@pytest.mark.slow
def test_opcheck(device):
    x, w = randn(T, H, device=device), nm.pack(weights("nvfp4", I, H, device=device))
    layer = make_layer("nvfp4", device)
    logits = torch.randn(T, E, device=device)
    for function, arguments, start in [
        ("gemm", {"x": x, "w": w, "out": x.new_zeros(T, I)}, ("", (), ())),
        ("moe", {"x": x, "logits": logits, "out": torch.zeros_like(x)}, layer._description()),
    ]:
        (text, inputs, outputs), _ = describe(function, arguments, start)
        checks = torch.library.opcheck(_library.run_op, ([*inputs], [*outputs], text, function))
        assert set(checks.values()) == {"SUCCESS"}


def traced_calls(device):
    layer = make_layer("nvfp4", device)
    w, grouped = weights("fp8_block", I, H, device=device), weights("bf16", E, I, H, device=device)
    linear = nm.Linear(weights("fp8", I, H, device=device), act_format="fp8")
    gate, up, down = layer.weights()
    routing = nm.Routing("softmax", top_k=2)
    counts = torch.tensor([1, 0, 2, 1], dtype=torch.int32, device=device)

    def everything(x):
        ids, chosen = nm.route(x[:, :E], routing)
        tokens = nm.quantize(x, "fp8_group")
        in_place = x.clone()
        layer(in_place, ids=ids, weights=chosen, out=in_place)
        return (
            layer(x),
            in_place,
            nm.fused_moe(x, gate, up, down, x[:, :E], routing=routing, out_dtype=torch.float32),
            nm.gemm(tokens, w),
            tokens.dequantize(),
            nm.gemm(x, grouped, activation="relu2", output_scale=0.5),
            nm.grouped_gemm(x, grouped, counts),
            nm.grouped_gemm(x, grouped, [1, 0, 2, 1]),
            linear(x),
        )

    return everything


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_into_one_graph_for_any_token_count(backend):
    torch.compiler.reset()
    everything = traced_calls("cpu")
    compiled = torch.compile(everything, fullgraph=True, backend=backend, dynamic=True)
    # Inductor would spend a minute on probing the CPU's vectors and on headers for its own kernels.
    with inductor.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        for tokens in (T, 9):
            x = randn(tokens, H)
            for got, want in zip(compiled(x), everything(x), strict=True):
                assert_same_bits(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_to_frozen_weights_raises(compiled):
    w = torch.nn.Parameter(randn(I, H))
    calls = [lambda x: nm.grouped_gemm(x.detach(), w[None], [T]), nm.Linear(w)]
    for call in calls:
        x = randn(T, H).requires_grad_()
        traced = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
        y = traced(x)
        with torch.no_grad():
            assert_same_bits(y, call(x))
        y += 1
        with pytest.raises(RuntimeError, match="narrowmm has no backward"):
            y.sum().backward()


def test_inference_mode(device):
    with torch.inference_mode():
        layer, other = make_layer("nvfp4", device), make_layer("nvfp4", device)
        x = randn(T, H, device=device)
        want = other(x)
    layer.load_state_dict(other.state_dict())
    assert_same_bits(layer(x), want)


@pytest.mark.gpu
def test_graph_replays_with_new_tokens_and_weights():
    layer, other = make_layer("nvfp4", "cuda"), make_layer("nvfp4", "cuda")
    x = randn(T, H, device="cuda")
    layer.warmup(T)
    graph, y = capture(lambda: layer(x))
    x.copy_(randn(T, H))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(y, other(x))


@pytest.mark.parametrize("format", FORMATS)
def test_state_dict_has_the_layout_of_checkpoints(format):
    gate, up, down = experts(format)
    state = nm.MoE(gate, up, down).state_dict()
    want = {}
    for name, w in {"gate": gate, "up": up, "down": down}.items():
        want[name] = w.data
        for part in ("scales", "global_scale"):
            if getattr(w, part, None) is not None:
                want[f"{name}_{part}"] = getattr(w, part)
    assert state.keys() == want.keys()
    for key, tensor in want.items():
        assert_same_bits(state[key], tensor, key)


@pytest.mark.parametrize("format", FORMATS)
def test_load_state_dict_keeps_addresses(format):
    model, other = (torch.nn.Sequential(make_layer(format)) for _ in range(2))
    x, before = randn(T, H), addresses(model)
    file = io.BytesIO()
    torch.save(other.state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bits(model(x), other(x))
    assert addresses(model) == before


def test_a_bad_state_dict_changes_nothing():
    layer, x = make_layer("nvfp4"), randn(T, H)
    want = layer(x)
    state = make_layer("nvfp4").state_dict()
    for bad, message in [
        (
            {**state, "down_scales": state["down_scales"][..., :2]},
            r"scales has shape \[4, 128, 2\]",
        ),
        ({**state, "router": randn(E, 8)}, r"router has shape \[4, 8\]"),
        ({key: state[key] for key in state if key != "up_scales"}, "without up_scales"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)
        assert_same_bits(layer(x), want)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"extra"'):
        layer.load_state_dict({**state, "extra": x})


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_a_layer_built_on_meta_loads(format, assign):
    layer, other, x = make_layer(format, "meta"), make_layer(format), randn(T, H)
    assert layer(x.to("meta")).shape == (T, H)
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(other.state_dict(), assign=assign)
    assert_same_bits(layer(x), other(x))


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4"])
def test_copies_and_pickles(format):
    layer, x = make_layer(format), randn(T, H)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert_same_bits(twin(x), layer(x))
        assert not set(addresses(twin).values()) & set(addresses(layer).values())


def test_a_pickle_never_holds_the_packed_layout():
    q = weights("int4", I, H)
    packed = nm.pack(q)
    stored = pickle.dumps(packed)
    assert q.data.numpy().tobytes() in stored
    assert_same_bits(pickle.loads(stored).data, packed.data)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_moves_between_devices(format):
    layer, x, logits = make_layer(format), randn(T, H), torch.randn(T, E)
    want = layer(x, logits)
    assert_rows_close(layer.cuda()(x.cuda(), logits.cuda()).cpu(), want, 1e-2)
    assert_same_bits(layer.cpu()(x, logits), want)


def test_casts_leave_quantised_weights_and_scales_alone():
    layer, x, logits = make_layer("fp8_block"), randn(T, H), torch.randn(T, E)
    want = layer(x, logits)
    for dtype in (torch.float16, torch.float32, torch.bfloat16):
        assert_same_bits(layer.to(dtype)(x, logits), want)


def test_a_cast_changes_16_bit_weights():
    w, x = randn(I, H), randn(T, H).half()
    assert_same_bits(nm.Linear(w).half()(x), nm.gemm(x, w.half()))


def test_keeps_one_copy():
    gate_up, down = randn(E, 2 * I, H), randn(E, H, I)
    layer = nm.MoE(gate_up[:, :I], gate_up[:, I:], down)
    assert addresses(layer) == {
        "gate": gate_up.data_ptr(),
        "up": gate_up[:, I:].data_ptr(),
        "down": down.data_ptr(),
    }
    narrow = experts("nvfp4")
    held = sum(buffer.nbytes for buffer in nm.MoE(*narrow).buffers())
    assert held <= 1.1 * sum(q.nbytes for q in narrow)


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_loads_its_own_experts_into_swapped_slots(format):
    layer = nm.MoE(*experts(format))
    x, ids, chosen = randn(T, H), torch.randint(2, (T, 1)), torch.ones(T, 1)
    want = layer(x, ids=ids, weights=chosen)
    layer.load_weights(*[w[:2] for w in layer.weights()], experts=[1, 0])
    assert_same_bits(layer(x, ids=1 - ids, weights=chosen), want)


VIEWS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "odd offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "padded rows": lambda t: torch.nn.functional.pad(t, (0, 3))[..., :-3],
    "every other column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=t.is_floating_point()),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS.keys())
def test_views(view, device):
    x, w, bias = (
        randn(T, H, device=device),
        randn(E, I, H, device=device),
        randn(E, I, device=device),
    )
    want = x.double() @ w.double().mT + bias.double()[:, None]
    assert_rows_close(nm.gemm(view(x), view(w), bias=view(bias)).detach(), want, 5e-3)
    assert_rows_close(nm.gemm(x, nm.pack(view(w)), bias=bias).detach(), want, 5e-3)

    given = experts("bf16", device)
    ids, chosen = nm.route(view(x[:, :E]), nm.Routing("renormalize", top_k=2))
    got = nm.MoE(*map(view, given))(view(x), ids=view(ids.long()), weights=view(chosen.detach()))
    assert_rows_close(got.detach(), oracle.moe(x, *given, ids, chosen.detach()), 1e-2)


def test_leading_dimensions(device):
    layer, x = make_layer("nvfp4", device), randn(3, 2, H, device=device).transpose(0, 1)
    assert_same_bits(layer(x), layer(x.reshape(T, H)).view(2, 3, H))
    assert_same_bits(layer(x[0, 0]), layer(x[0, :1])[0])
    assert layer(x[:, :0]).shape == (2, 0, H)


def test_expanded_rows():
    x, w = randn(1, H), randn(1, I, H)
    assert_same_bits(nm.gemm(x.expand(T, H), w.expand(E, I, H)), nm.gemm(x, w).expand(E, T, I))


def test_writes_beside_its_input_in_one_buffer(device):
    buffer, w = randn(T, H + I, device=device), randn(I, H, device=device)
    x = buffer[:, :H].clone()
    nm.gemm(buffer[:, :H], w, out=buffer[:, H:])
    assert_same_bits(buffer, torch.cat([x, nm.gemm(x, w)], dim=1))


@pytest.mark.parametrize("act_format", [None, "fp8", "nvfp4"])
def test_linear(act_format, device):
    w, bias = weights(act_format or "int4", I, H, device=device), randn(I, device=device)
    x = randn(2, 3, H, device=device)
    # Without a calibrated scale, each token is a matrix of its own.
    tokens = (
        nm.quantize(x.unsqueeze(-2), act_format).dequantize().view(x.shape) if act_format else x
    )
    want = tokens.double() @ w.dequantize().double().T + bias.double()
    linear = nm.Linear(w, bias, act_format=act_format)
    assert_rows_close(linear(x), want, 5e-3)
    assert_rows_close(linear(x, out=torch.empty_like(want, dtype=torch.float32)), want, 5e-3)


def test_imports_nothing_from_pytorchs_cpp_api():
    command = ["nm", "--dynamic", "--undefined-only", "--demangle", _library.extension.__file__]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_empty_strided" in symbols
    assert not [name for name in (" at::", " c10::", " torch::") if name in symbols]
