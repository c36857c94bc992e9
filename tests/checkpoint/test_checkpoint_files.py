"""Checkpoints that are damaged, saved differently, or on the Hub."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

import narrowmm as nm
from checks import assert_same_bits
from tiny_models import build, edit_json, edit_tensors, tokens

INDEX = "model.safetensors.index.json"
TENSOR = "model.layers.1.mlp.experts.5.up_proj.weight"


def read(source, layer=1, **options):
    return nm.MoE.from_checkpoint(source, layer=layer, device="cpu", **options)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    model = build("qwen3_softmax")
    model.save_pretrained(root / "single")
    model.save_pretrained(root / "sharded", max_shard_size="60KB")
    return root


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "single")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "sharded")


def weight_map(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark_and_crlf(sharded, encoding):
    expected = read(sharded)(tokens())
    for path in sharded.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same_bits(read(sharded)(tokens()), expected)


def test_a_missing_shard_is_named(sharded):
    shard = weight_map(sharded)[TENSOR]
    (sharded / shard).unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard} is missing"):
        read(sharded)


@pytest.mark.parametrize("length", [0, 40, -1])
def test_a_truncated_shard_is_named(sharded, length):
    path = sharded / weight_map(sharded)[TENSOR]
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        read(sharded)


def test_a_missing_tensor_is_named(single):
    edit_tensors(single, lambda tensors: tensors.pop(TENSOR))
    with pytest.raises(ValueError, match=f"model.safetensors: tensor {TENSOR} is missing"):
        read(single)


def test_a_tensor_that_is_not_where_the_index_says(sharded):
    entries = weight_map(sharded)
    other = entries["lm_head.weight"]
    edit_json(sharded / INDEX, weight_map=entries | {TENSOR: other})
    with pytest.raises(ValueError, match=f"{other}: tensor {TENSOR}, which the index lists"):
        read(sharded)


@pytest.mark.parametrize("entry", ["../single/model.safetensors", "absolute"])
def test_an_index_entry_is_never_followed_out_of_the_folder(sharded, single, entry):
    outside = single / "model.safetensors"
    entry = str(outside) if entry == "absolute" else entry
    edit_json(sharded / INDEX, weight_map=weight_map(sharded) | {TENSOR: entry})
    with pytest.raises(ValueError, match=r"index\.json: entry .* out of the model's folder"):
        read(sharded)


def test_shards_may_be_links_to_another_folder(sharded, tmp_path):
    expected = read(sharded)(tokens())
    for shard in sharded.glob("*.safetensors"):
        shard.symlink_to(shard.rename(tmp_path / shard.name))
    assert_same_bits(read(sharded)(tokens()), expected)
    (tmp_path / weight_map(sharded)[TENSOR]).unlink()
    with pytest.raises(FileNotFoundError, match=r"is a link to .*, which is missing"):
        read(sharded)


@pytest.mark.parametrize("keeps_shards", [False, True])
def test_a_single_file_wins_over_an_index_as_in_transformers(single, sharded, keeps_shards):
    edit_tensors(single, lambda t: t[TENSOR].mul_(3))
    expected, stale = read(single)(tokens()), read(sharded)(tokens())
    assert not torch.equal(expected, stale)
    for path in sharded.glob("model*" if keeps_shards else INDEX):
        shutil.copy(path, single)
    assert_same_bits(read(single)(tokens()), expected)
    if keeps_shards:
        edit_json(single / "config.json", transformers_weights=INDEX)
        assert_same_bits(read(single)(tokens()), stale)


def test_a_tensor_that_the_index_leaves_out_is_not_dropped(single):
    entries = dict.fromkeys(load_file(single / "model.safetensors"), "one.safetensors")
    edit_tensors(single, lambda t: t.update({TENSOR + "_scale": torch.ones(1)}))
    (single / "model.safetensors").rename(single / "one.safetensors")
    (single / INDEX).write_text(json.dumps({"weight_map": entries}))
    with pytest.raises(ValueError, match=f"{TENSOR}_scale is not in the index"):
        read(single)


@pytest.mark.parametrize("name", ["config.json", INDEX, None])
def test_a_git_lfs_pointer_is_named(sharded, name):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    (sharded / (name or weight_map(sharded)[TENSOR])).write_text(pointer)
    with pytest.raises(ValueError, match="git lfs pull"):
        read(sharded)


def test_gguf_is_named(single):
    path = (single / "model.safetensors").rename(single / "model-Q4_K_M.gguf")
    for source in (single, path):
        with pytest.raises(ValueError, match=r"Q4_K_M\.gguf is in GGUF"):
            read(source)
    (single / "config.json").unlink()
    with pytest.raises(ValueError, match="is in GGUF"):
        read(single)


def test_an_adapter_on_the_block_is_refused(single):
    expected = read(single)(tokens())
    (single / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json: the adapter may change any"):
        read(single)
    stem, path = "base_model.model.model.layers.1.", single / "adapter_model.safetensors"
    save_file({stem + "self_attn.q_proj.lora_A.weight": torch.ones(1)}, path)
    assert_same_bits(read(single)(tokens()), expected)
    save_file({stem + "mlp.experts.lora_A.weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=r"changes this block, with .*experts\.lora_A"):
        read(single)


@pytest.mark.parametrize("depth", [100, 200_000])
def test_deep_json_is_refused(single, depth):
    (single / "config.json").write_text('{"text_config":' * depth + "1" + "}" * depth)
    with pytest.raises(ValueError, match=r"config\.json is nested more than"):
        read(single)


def test_pickles_are_never_read(single):
    (single / "model.safetensors").rename(single / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled weights"):
        read(single)
    (single / INDEX).write_text(json.dumps({"weight_map": {TENSOR: "pytorch_model.bin"}}))
    with pytest.raises(ValueError, match=r"not a \.safetensors file"):
        read(single)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba"}, r"config\.json: \"model_type\" is 'jamba'"),
        ({"hidden_act": "relu"}, r"config\.json: \"hidden_act\" is 'relu'"),
        ({"num_experts_per_tok": None}, r"config\.json: \"num_experts_per_tok\" is missing"),
        ({"norm_topk_prob": "false"}, r"\"norm_topk_prob\" is 'false', expected bool"),
        ({"moe_intermediate_size": 64}, r"gate_proj\.weight has shape \[96, 128\]"),
        ({"num_hidden_layers": 10**9}, r"\"num_hidden_layers\" is 1000000000, expected 0 to"),
        ({"num_experts": 10**9}, "takes 2 of 1000000000 experts"),
        ({"num_experts_per_tok": 10**9}, "takes 1000000000 of 8 experts"),
        ({"hidden_size": 10**12}, r"gate\.weight has shape \[8, 128\]"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ({"quantization_config": {"quant_method": "fp8", "rotation": "h"}}, "rotation is 'h'"),
        ({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "quant_algo is 'NVFP4_AWQ'"),
    ],
)
def test_a_config_that_cannot_be_run(single, changes, message):
    edit_json(single / "config.json", **{"num_local_experts": None, "num_experts": 8} | changes)
    with pytest.raises(ValueError, match=message):
        read(single)


def test_broken_json_is_named(single):
    (single / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        read(single)


def test_narrow_weights_without_a_scheme_are_refused(single):
    edit_tensors(single, lambda t: t.update({TENSOR: t[TENSOR].to(torch.float8_e4m3fn)}))
    with pytest.raises(ValueError, match=f"{TENSOR} is torch.float8_e4m3fn"):
        read(single)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 0}, "layer is 0, expected one of the MoE layers .*: 1"),
        ({"tp": (2, 2)}, r"tp is \(2, 2\)"),
        ({"ep": 2}, "ep is 2"),
        ({"ep": (0, 9)}, "8 experts cannot be divided among 9"),
        ({"quantize": "fp4"}, "quantize is 'fp4'"),
        ({"quantize": "nvfp4", "group_size": 64}, "group_size has no effect"),
        ({"revision": "main"}, "is for Hub names"),
        ({"quantise": "nvfp4"}, "no option 'quantise'"),
    ],
)
def test_bad_options(originals, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(originals / "single", **options)


def test_a_mistyped_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a Hub name"):
        read(tmp_path / "absent")


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    """Serves `sharded` into a cache laid out as the Hub client's. Yields the snapshot's folder."""
    snapshot = tmp_path / "cache/models--owner--model/snapshots/0123abcd"
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(sharded, snapshot.parents[1] / "blobs")

    def download(name, file, revision):
        if name != "owner/model":
            raise LocalEntryNotFoundError("no connection")
        if not (blobs / file).exists():
            raise EntryNotFoundError(file)
        assert revision == (None if file == "config.json" else snapshot.name)
        (snapshot / file).symlink_to(blobs / file)
        return str(snapshot / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return snapshot


def test_a_hub_name_fetches_only_the_shards_of_this_share(hub, sharded):
    expected = read(sharded, ep=(1, 2))(tokens())
    assert_same_bits(read("owner/model", ep=(1, 2))(tokens()), expected)
    wanted = ("1.mlp.gate.", *(f"1.mlp.experts.{expert}." for expert in range(4, 8)))
    shards = weight_map(sharded)
    needed = {shard for name, shard in shards.items() if any(part in name for part in wanted)}
    assert {path.name for path in hub.glob("*.safetensors")} == needed < set(shards.values())
    assert_same_bits(read(hub, ep=(1, 2))(tokens()), expected)


def test_a_hub_that_cannot_be_reached(hub):
    with pytest.raises(FileNotFoundError, match=r"owner/other is not a folder.*no connection"):
        read("owner/other")
