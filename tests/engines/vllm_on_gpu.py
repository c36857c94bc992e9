"""vllm_on_gpu.py FOLDER: runs the engines of test_vllm_gpu.py, and stores their answers."""

import json
import multiprocessing
import os
import socket
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm_engine import post

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from quick_vllm import import_before_forking, set_up_fork
from random_models import MODELS
from side_by_side import side_by_side

PROMPT = [(37 * place) % 512 for place in range(96)]
RANK = 8
OPTIONS = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "max_model_len": 128}
OPTIONS |= {"max_num_batched_tokens": 512, "max_num_seqs": 4}
OPTIONS |= {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.01}
STOCK = {"enforce_eager": True}
OURS = {"additional_config": {"narrowmm": True}}
OURS |= {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}}


def write_model(folder, name, seed=0):
    """Only the routers and the experts differ with the seed."""
    model, cpu = MODELS[name].tiny(), torch.device("cpu")
    tensors = dict(model.tensors(cpu))
    tensors |= {key: each for key, each in model.tensors(cpu, seed) if ".mlp." in key}
    folder.mkdir(parents=True)
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config()))
    return str(folder)


def write_adapter(folder, name, seed):
    model, names, tensors = MODELS[name].tiny(), ["gate_proj", "up_proj", "down_proj"], {}
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    for layer in range(model.layers):
        for expert in range(model.experts):
            for key in names:
                stem = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{key}"
                tensors[f"{stem}.lora_A.weight"] = draw(RANK, model.hidden).bfloat16() / 16
                tensors[f"{stem}.lora_B.weight"] = draw(model.hidden, RANK).bfloat16() / 5
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": names}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def generate(llm, prompts, adapters=None, **asked):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **asked)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, sampling, lora_request=adapters, use_tqdm=False)


def values(tokens, rows):
    return [row[token].logprob for token, row in zip(tokens, rows, strict=True) if row]


def scored(llm, prompts, adapters=None):
    answers = generate(llm, prompts, adapters, max_tokens=1, prompt_logprobs=0)
    return [values(each.prompt_token_ids, each.prompt_logprobs) for each in answers]


def answers(llm, count=1, adapters=None):
    """Log-probabilities of the prompt, and of what follows: as decoded, and then as a prefill."""
    prompts = [PROMPT[place:] for place in range(count)]
    outputs = generate(llm, prompts, adapters, max_tokens=24, logprobs=0)
    outputs = [each.outputs[0] for each in outputs]
    whole = [[*prompt, *each.token_ids] for prompt, each in zip(prompts, outputs, strict=True)]
    again = scored(llm, whole, adapters)
    return {
        "prompt": [row[:-24] for row in again],
        "decoded": [values(each.token_ids, each.logprobs) for each in outputs],
        "prefilled": [row[-24:] for row in again],
    }


def lifetime(scratch, name, options, reload_mode):
    from vllm import LLM

    os.environ["VLLM_RELOAD_MODE"] = reload_mode
    first, second = (write_model(scratch / str(seed), name, seed) for seed in (0, 1))
    llm = LLM(first, enable_sleep_mode=True, **OPTIONS, **options)
    yield "first", answers(llm)
    yield "padded", answers(llm, 3)
    # vLLM asserts that sleep left more of the card free, while other engines are taking some.
    memory = torch.accelerator.get_memory_info()
    torch.accelerator.get_memory_info = lambda *device: memory
    llm.sleep(1)
    llm.wake_up()
    yield "woken", answers(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
    yield "reloaded", answers(llm)
    llm.sleep(2)
    llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": first})
    yield "woken empty", answers(llm)


def plain(scratch, name, options):
    from vllm import LLM

    first, second = (write_model(scratch / str(seed), name, seed) for seed in (0, 1))
    llm = LLM(first, **OPTIONS, **options)
    yield "first", answers(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
    yield "reloaded", answers(llm)


def invariant(scratch, name):
    from vllm import LLM

    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    llm = LLM(write_model(scratch / "0", name), **OPTIONS, **OURS)
    yield "alone", answers(llm)
    yield "together", answers(llm, 4)


def adapted(scratch, name, options):
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    lora = {"enable_lora": True, "max_loras": 2, "max_lora_rank": RANK}
    llm = LLM(write_model(scratch / "0", name), **lora, **OPTIONS, **options)
    paths = {seed: write_adapter(scratch / str(seed), name, seed) for seed in (1, 2)}
    one, two = (LoRARequest(str(seed), seed, path) for seed, path in paths.items())
    yield "none", answers(llm, 3)
    yield "mixed", answers(llm, 3, [one, None, two])
    yield "swapped", answers(llm, 3, [two, None, one])


def served(scratch, name):
    """The command `vllm serve`, in a fork."""
    from vllm.entrypoints.cli.main import main

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sys.argv = ["vllm", "serve", write_model(scratch / "0", name), "--host=127.0.0.1"]
    sys.argv += [f"--port={port}", "--skip-tokenizer-init", "--no-enable-prefix-caching"]
    for key, value in (OPTIONS | OURS).items():
        if not isinstance(value, bool):
            sys.argv.append(f"--{key.replace('_', '-')}={json.dumps(value)}")
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    server = multiprocessing.get_context("fork").Process(target=main)
    server.start()
    try:
        while "Application startup complete" not in Path(f"{scratch}.log").read_text():
            server.join(0.2)
            assert server.is_alive()
        body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "prompt_logprobs": 0}
        yield "answer", post(port, body | {"ignore_eos": True})
    finally:
        server.terminate()
        server.join()


GPT_OSS, FP8, BF16 = "gpt-oss-20b", "qwen3-30b-a3b-fp8", "qwen3-30b-a3b-bf16-24-layers"
RUNS = {
    "mxfp4.stock": partial(plain, name=GPT_OSS, options=STOCK),
    "mxfp4": partial(lifetime, name=GPT_OSS, options=OURS, reload_mode="direct"),
    "fp8.stock": partial(plain, name=FP8, options=STOCK),
    "fp8": partial(lifetime, name=FP8, options=OURS, reload_mode="layerwise"),
    "invariant": partial(invariant, name=BF16),
    "adapters.stock": partial(adapted, name=FP8, options=STOCK),
    "adapters": partial(adapted, name=FP8, options=OURS),
    "server": partial(served, name=GPT_OSS),
}


def run(folder, name):
    """Stores each answer as it comes, so that a later fault fails only its own test."""
    set_up_fork(folder / name)
    os.environ["VLLM_USE_DEEP_GEMM"] = "0"  # so that narrowmm takes FP8 linear layers too
    torch.set_num_threads(1)  # a pool of threads would not survive the server's fork
    result = {}
    for key, value in RUNS[name](folder / name):
        result[key] = value
        (folder / f"{name}.json").write_text(json.dumps(result))
    return lambda: None


if __name__ == "__main__":
    import_before_forking()
    folder = Path(sys.argv[1])
    side_by_side({name: partial(run, folder, name) for name in RUNS}, folder)
