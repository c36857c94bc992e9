"""The whole of SGLang, on the CPU, which finds the plug-in by its entry point."""

import importlib.util
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("sglang"), reason="needs SGLang; run scripts/test-sglang"
)

PROMPT = list(range(3, 27))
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def server(tmp_path):
    """Starts on a model's folder, and returns a function that posts to it."""
    port, log, processes = free_port(), tmp_path / "log", []
    key = secrets.token_hex()  # SGLang 1.0 takes updates only from an administrator
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    (tmp_path / "sgl_kernel.py").write_text(NO_KERNELS)
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/rendezvous",
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the default needs a newer PyTorch
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    flags = f"""--moe-runner-backend narrowmm --device cpu --attention-backend torch_native
        --host 127.0.0.1 --port {port} --nccl-port {free_port()} --skip-tokenizer-init
        --skip-server-warmup --grammar-backend none --disable-overlap-schedule --admin-api-key {key}
        --max-total-tokens 256 --max-prefill-tokens 64 --chunked-prefill-size 64"""

    def post(path, **body):
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == 200, log.read_text()
        return json.load(response)

    def start(folder):
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder]
        with log.open("w") as output:
            streams = {"stdout": output, "stderr": output, "start_new_session": True}
            processes.append(subprocess.Popen(command + flags.split(), env=environment, **streams))
        deadline = time.monotonic() + 400
        while not is_listening(port):
            assert processes[0].poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        return post, log

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def assert_generates_as(model, post):
    options = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    answer = post("/generate", input_ids=PROMPT, sampling_params=options, return_logprob=True)
    got, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + list(tokens)])).logits[0, len(PROMPT) - 1 : -1]
    want = logits.log_softmax(-1)
    torch.testing.assert_close(torch.tensor(got), want[range(8), tokens], atol=0.05, rtol=0)
    torch.testing.assert_close(torch.tensor(got), want.amax(-1), atol=0.05, rtol=0)


def test_the_server_answers_through_narrowmm_before_and_after_an_update(server, tmp_path):
    first, second = (write_model(tmp_path / str(seed), seed) for seed in (0, 1))
    post, log = server(tmp_path / "0")
    assert "and layers like it: serving UnquantizedFusedMoEMethod" in log.read_text()
    assert_generates_as(first, post)
    assert post("/update_weights_from_disk", model_path=str(tmp_path / "1"))["success"]
    assert_generates_as(second, post)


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
