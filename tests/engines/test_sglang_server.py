"""The whole of SGLang, on the CPU, which finds the plug-in by its entry point."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from sglang_server import Server

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("sglang"), reason="needs SGLang; run scripts/test-sglang"
)

PROMPT = list(range(3, 27))
FLAGS = """--moe-runner-backend narrowmm --device cpu --attention-backend torch_native
    --disable-overlap-schedule --max-total-tokens 256 --max-prefill-tokens 64
    --chunked-prefill-size 64"""
# SGLang imports its CPU kernels, which PyPI does not have, but can serve this model without them.
NO_KERNELS = """
def __getattr__(name):
    def refuse(*given, **named):
        raise NotImplementedError(f"sgl_kernel.{name}")

    if name.startswith("__"):
        raise AttributeError(name)
    return refuse
"""


def write_model(folder, seed):
    """Returns the model in FP32. Its experts are large enough to decide its output."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "vocab_size": 256, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 128}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, norm_topk_prob=True))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= 5 if ".mlp." in name or "lm_head" in name else 1
    model.bfloat16().save_pretrained(folder)
    return model.float()


def assert_generates_as(model, server):
    answer = server.generate(PROMPT, 8)
    got, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + list(tokens)])).logits[0, len(PROMPT) - 1 : -1]
    want = logits.log_softmax(-1)
    torch.testing.assert_close(torch.tensor(got), want[range(8), tokens], atol=0.05, rtol=0)
    torch.testing.assert_close(torch.tensor(got), want.amax(-1), atol=0.05, rtol=0)


def test_the_server_answers_through_narrowmm_before_and_after_an_update(tmp_path):
    first, second = (write_model(tmp_path / str(seed), seed) for seed in (0, 1))
    (tmp_path / "sgl_kernel.py").write_text(NO_KERNELS)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    settings = {"PYTHONPATH": paths, "SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    with Server(tmp_path / "0", tmp_path, FLAGS, **settings) as server:
        assert_generates_as(first, server)
        assert "serving UnquantizedFusedMoEMethod, with its router" in server.log()
        server.update(tmp_path / "1")
        assert_generates_as(second, server)


def test_without_the_flag_nothing_of_narrowmm_is_imported():
    script = """if True:
        import sys
        from sglang.srt import plugins, runtime_context, server_args

        before = set(sys.modules)
        plugins.load_plugins()
        assert "narrowmm" in server_args.MOE_RUNNER_BACKEND_CHOICES
        added = set(sys.modules) - before
        runtime_context.publish(server_args.ServerArgs(model_path="dummy"), role="scheduler")
        assert "narrowmm" not in sys.modules
        assert added == {"narrowmm_plugins", "narrowmm_plugins.sglang"}, added
    """
    subprocess.run([sys.executable, "-c", script], check=True)
