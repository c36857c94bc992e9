"""Starts vLLM with the options in its argument, and prints a fixed prompt's log-probabilities."""

import json
import sys
import urllib.request

PROMPT = [(37 * place) % 512 for place in range(48)]


def post(port, body):
    """Asks the server on this machine for a completion."""
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=1200) as answer:
        return json.load(answer)


def log_probabilities(llm):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=0, detokenize=False)
    [answer] = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    return [
        row[token].logprob for token, row in zip(PROMPT, answer.prompt_logprobs, strict=True) if row
    ]


if __name__ == "__main__":
    from vllm import LLM

    options = json.loads(sys.argv[1])
    other = options.pop("reload", None)
    llm = LLM(
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=2,
        **options,
    )
    result = {"first": log_probabilities(llm)}
    if other:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        result["reloaded"] = log_probabilities(llm)
    result["entry_point_ran"] = "narrowmm_plugins" in sys.modules
    result["imported"] = "narrowmm" in sys.modules
    print("\nRESULT", json.dumps(result), flush=True)
