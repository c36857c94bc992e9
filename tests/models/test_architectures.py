"""convert and experts_implementation, on every architecture that transformers gives experts."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from small import EXPERTS, LAYERS, logits, random_model, shrunk

import narrowmm as nm
import narrowmm.transformers
from checks import assert_same_bits, row_errors
from model_checks import LayerCalls

SOURCES = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
ON_THE_INTERFACE = [
    path.parent.name for path in SOURCES if "\n@use_experts_implementation" in path.read_text()
]
SOME = {"num_experts": EXPERTS, "moe_intermediate_size": 128, "top_k_experts": 4}
# Defaults that describe no MoE model, or that fit only the full sizes.
CHANGES = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 0, 1, 1]},
    "deepseek_ocr2": {"num_experts_per_tok": 4, "mlp_layer_types": ["sparse"] * LAYERS},
    "deepseek_v2": {"num_experts_per_tok": 4},
    "diffusion_gemma": SOME,
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 4},
    "ernie4_5_vl_moe": {"num_attention_heads": 2, "moe_intermediate_size": [128, 64]},
    "gemma4": SOME | {"enable_moe_block": True},
    "glm4v_moe": {"head_dim": 128},
    "granitemoehybrid": {
        "mamba_d_head": "auto",
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "layer_types": ["mamba", "attention"] * 2,
    },
    "hunyuan_v1_moe": {"head_dim": 64, "num_experts": EXPERTS, "moe_topk": 4},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4},
    "step3p7": {"sliding_window": 8, "swiglu_limits": [0, 0, 1, 1]},
}


def text_model(name):
    """The last language model that the architecture defines, at its config's defaults."""
    code = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    found = [
        kind
        for kind in vars(code).values()
        if isinstance(kind, type)
        and kind.__module__ == code.__name__
        and re.search("(ForCausalLM|(?<!PreTrained)Model)$", kind.__name__)
        and issubclass(kind, transformers.PreTrainedModel)
        and not kind.config_class.sub_configs
        and not re.search("Vision|Audio|Talker|Code2Wav", kind.__name__)
        and hasattr(kind.config_class(), "vocab_size")
    ]
    defaults = found[-1].config_class().to_dict()
    del defaults["model_type"]
    return random_model(
        found[-1], found[-1].config_class(**shrunk(defaults) | CHANGES.get(name, {}))
    )


@pytest.mark.parametrize("name", ON_THE_INTERFACE)
def test_both_ways_in_give_the_models_own_logits(name):
    model = text_model(name)
    want = logits(copy.deepcopy(model).float())
    own_error = row_errors(logits(model), want).median()
    model.set_experts_implementation("narrowmm")
    with LayerCalls() as calls:
        in_place = logits(model)
    assert calls.count >= 1
    # The rest of the model rounds to BF16 as it did, and causes most of the error.
    assert row_errors(in_place, want).median() < 1.5 * own_error
    model.set_experts_implementation("eager")
    assert_same_bits(logits(nm.convert(model)), in_place)


@pytest.mark.parametrize(
    "name", ["aria_text", "dbrx", "jetmoe", "longcat_flash", "nllb-moe", "switch_transformers"]
)
def test_the_others_are_refused_with_the_cause(name):
    if name.removesuffix("_text") in ON_THE_INTERFACE:
        pytest.skip("this release of transformers has moved it to the interface")
    changes = {"attn_config": {"rope_theta": 1e4}} if name == "dbrx" else {}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(name, **changes)
        )
    with pytest.raises(ValueError, match="does not use transformers' experts interface"):
        nm.convert(model)
    with pytest.raises(ValueError, match="does not use transformers' experts interface"):
        model.set_experts_implementation("narrowmm")
