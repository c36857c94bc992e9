"""`python -m sglang.launch_server`, on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """Starts at once. A request waits until it listens."""

    def __init__(self, model, scratch, flags, **settings):
        scratch.mkdir(exist_ok=True)
        self._port, self._log = free_port(), scratch / "log"
        self._key = secrets.token_hex()  # SGLang 1.0 takes updates only from an administrator
        settings |= {
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
            "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the default needs a newer PyTorch
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
        }
        flags += f""" --host 127.0.0.1 --port {self._port} --nccl-port {free_port()}
            --admin-api-key {self._key} --skip-tokenizer-init --skip-server-warmup
            --grammar-backend none"""
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
        with self._log.open("w") as output:
            streams = {"stdout": output, "stderr": output, "start_new_session": True}
            self._process = subprocess.Popen(
                command + flags.split(), env=os.environ | settings, **streams
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def log(self):
        return self._log.read_text()

    def post(self, path, **body):
        deadline = time.monotonic() + 900
        while not is_listening(self._port):
            assert self._process.poll() is None and time.monotonic() < deadline, self.log()[-4000:]
            time.sleep(0.1)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        connection = HTTPConnection("127.0.0.1", self._port, timeout=300)
        connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == 200, self.log()[-4000:]
        return json.load(response)

    def generate(self, prompt, tokens, **more):
        """Greedily, with log-probabilities. A list of prompts gives a list of answers."""
        options = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        asked = {"input_ids": prompt, "sampling_params": options, "return_logprob": True}
        return self.post("/generate", **asked, **more)

    def update(self, model):
        assert self.post("/update_weights_from_disk", model_path=str(model))["success"]
