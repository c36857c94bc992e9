"""Formats, shapes, batch kinds, epilogues, layouts and configs, drawn together.

A failure repeats with its test id. NARROWMM_TEST_SEED draws other cases.
"""

import os
from random import Random

import pytest
import torch

from gemm_draws import Draw, Variant

SEED = int(os.environ.get("NARROWMM_TEST_SEED", "0"))


@pytest.mark.parametrize("index", range(64))
def test_random_gemms(device, index):
    random = Random(f"{SEED} {index}")
    torch.manual_seed(random.getrandbits(32))
    variant = Variant.draw(random, index)
    drawn = []

    def choose_config(valid):
        """A random one, kept for as long as it stays valid, so that few kernels are compiled."""
        if not drawn or drawn[-1] not in valid:
            drawn.append(random.choice(valid))
        return drawn[-1]

    for number in range(2 if device == "cpu" else 8):
        draw = Draw(random, variant, device)
        try:
            draw.check(choose_config)
        except Exception as error:
            error.add_note(f"NARROWMM_TEST_SEED={SEED}, draw {number}: {draw}")
            raise
