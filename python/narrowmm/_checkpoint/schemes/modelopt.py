"""ModelOpt's settings: one algorithm for all modules but some, or one for each module."""

import fnmatch
import re
from collections.abc import Callable

from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import Declared

# Whether each algorithm quantises tokens. Others smooth, rotate or add a low-rank term.
_QUANTIZES_TOKENS = {
    "FP8": True,
    "FP8_PER_CHANNEL_PER_TOKEN": True,
    "FP8_BLOCK_SCALES": True,
    "FP8_PB_WO": False,
    "MXFP8": True,
    "MXFP4": True,
    "W4A8_MXFP4_FP8": True,
    "W4A8_MXFP4_MXFP8": True,
    "W4A16_MXFP4": False,
    "W8A16": False,
    "NVFP4": True,
    "W4A8_NVFP4_FP8": True,
    "W4A16_NVFP4": False,
}


def _declare(config: Section) -> Callable[[str], Declared]:
    if "quantization" in config.values:
        config = config.section("quantization")
    patterns = config.strings("ignore") + config.strings("exclude_modules")
    excluded = re.compile("|".join(map(fnmatch.translate, patterns)) or "$^")
    layers = config.section("quantized_layers")

    def declared(stem: str) -> Declared:
        owners = [stem.rsplit(".", cut)[0] for cut in range(stem.count(".") + 1)]
        own = config
        if str(config.values.get("quant_algo")).upper() == "MIXED_PRECISION":
            name = next((name for name in owners if name in layers.values), None)
            if name is None:
                return Declared("modelopt")
            own = layers.section(name)
        elif any(map(excluded.match, owners)):
            return Declared("modelopt")
        return Declared("modelopt", _QUANTIZES_TOKENS[own.choice("quant_algo", *_QUANTIZES_TOKENS)])

    return declared


METHODS = {"modelopt": _declare, "modelopt_fp4": _declare, "modelopt_mixed": _declare}
