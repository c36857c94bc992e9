"""Upstream's activation and its scales. The kernels take their accumulator units as they are."""

from typing import Any

from narrowmm._functions.activation import KINDS
from narrowmm._native.checks import refuse_unused
from narrowmm.compat._arguments import Arguments

# By ActivationType. Upstream's ungated GELU is the tanh form.
_KINDS = {
    0: "gelu_tanh",
    3: "swiglu",
    4: "geglu",
    6: "relu2",
    7: "swiglu_step",
    8: "geglu_tanh",
    10: "situ",
}
_CONSTANTS = {"gemm1_alpha": "alpha", "gemm1_beta": "beta", "gemm1_clamp_limit": "limit"}
_SITU_CONSTANTS = {"gemm1_alpha": "alpha", "gemm1_beta": "limit"}
_STEP_LIMIT = 7.0  # in real units
_SCALES = {
    name.format(word): role
    for word in ("scale", "scales")  # the calls differ
    for name, role in (
        ("output1_{}_scalar", "up_output_scale"),
        ("output1_{}_gate_scalar", "activation_input_scale"),
        ("output2_{}_scalar", "expert_scale"),
    )
}


def read_activation(given: Arguments, experts: int) -> dict[str, Any]:
    """As arguments of the layer."""
    kind = _KINDS[given.choice("activation_type", tuple(_KINDS), absent=3)]
    found: dict[str, Any] = {"activation": kind}
    for name in given.among(_SCALES):
        found[_SCALES[name]] = given.floats(name, experts)
    roles = _SITU_CONSTANTS if kind == "situ" else _CONSTANTS
    for name in given.among(roles):
        if roles[name] in KINDS[kind].constants:
            number = roles[name] == "limit" and isinstance(given.peek(name), float | int)
            found[roles[name]] = given.positive(name) if number else given.floats(name, experts)

    unit = found.get("activation_input_scale")
    if kind == "swiglu_step" and "limit" not in found:
        found["limit"] = _STEP_LIMIT if unit is None else _STEP_LIMIT / unit
    if kind == "situ":
        # Upstream does not say in which units it bounds `up` then.
        refuse_unused(given.function, "on Situ", output1_scale_gate_scalar=unit)
        found["limit"] = found.get("limit", 1.0)
    return found
