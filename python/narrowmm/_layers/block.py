"""What some models put round their routed experts, and the library's one call does not hold.

    x --+-- router, or the table of token ids ------.
        +-- latent_in -- routed experts -- weighted sum -- latent_norm -- latent_out --(+)-- y
        '-- shared ---------------------------------------------------------------------'

Each part is optional. The sums between them are FP32.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import RMSNorm
from torch.nn.functional import rms_norm

from narrowmm._functions.gemm import gemm
from narrowmm._functions.gemm_arguments import ask_gemm
from narrowmm._functions.routing import Routing, route
from narrowmm._layers.layer_state import LayerState
from narrowmm._layers.linear import Linear
from narrowmm._native.checks import check_choice, check_device, check_shape, check_type
from narrowmm._native.formats import check_size, float_format
from narrowmm._tensor.memory import check_out

_INTEGERS = (torch.int32, torch.int64)
_LAUNCH_OPTIONS = ("batch_invariant", "max_sms", "dependent_launch")


class Block(LayerState):
    """A layer's experts, with the parts round them."""

    out_features: int
    # Children, which exist only if they were given.
    shared: "Block"
    latent_in: Linear
    latent_out: Linear
    # The epsilon of each norm that the layer has. Its weight is the buffer of the same name.
    _epsilons: dict[str, float | None] = {}  # noqa: RUF012 (replaced, never changed in place)

    def _take_parts(
        self, modules: dict[str, Any], norms: dict[str, RMSNorm | None], like: Tensor
    ) -> dict[str, Tensor]:
        """Makes children of `modules`, and returns the weights of `norms`."""
        for name, module in modules.items():
            if module is not None:
                check_type("MoE", name, module, Block if name == "shared" else Linear)
                check_device("MoE", name, next(module.buffers()), like.device)
                self.add_module(name, module)
        weights: dict[str, Tensor] = {}
        for name, norm in norms.items():
            if norm is not None:
                check_type("MoE", name, norm, RMSNorm)
                ones = like.new_ones(norm.normalized_shape, dtype=torch.float32)
                weights[name] = ones if norm.weight is None else norm.weight
                self._epsilons = self._epsilons | {name: norm.eps}
        return weights

    def _check_parts(self) -> None:
        """Also sets the widths that the layer takes and returns."""
        parts: Any = self._modules
        buffers, up = self._buffers, self._weight("up")
        self.hidden_size, self.out_features = up.shape[2], self._columns()
        given = {*parts, *buffers, *self._settings}
        for name, needed in (
            ("latent_in", "latent_out"),
            ("latent_out", "latent_in"),
            ("latent_norm", "latent_out"),
            ("router_bias", "router"),
            ("router_norm", "router"),
            ("router", "routing"),
            ("token_experts", "routing"),
        ):
            if name in given and needed not in given:
                raise ValueError(f"MoE: {name} has no effect without {needed}; leave it out")
        if "latent_in" in parts:
            first, last = parts["latent_in"], parts["latent_out"]
            for name, linear, expected in (
                ("latent_in", first, (self.hidden_size, first.in_features)),
                ("latent_out", last, (last.out_features, self.out_features)),
            ):
                check_shape("MoE", name, (linear.out_features, linear.in_features), expected)
            self.hidden_size, self.out_features = first.in_features, last.out_features
        if "shared" in parts:
            shared = parts["shared"]
            held = len(shared._weight("up"))
            sizes = (held, shared.num_experts, shared.hidden_size, shared.out_features)
            if sizes != (1, 1, self.hidden_size, self.out_features):
                raise ValueError(
                    f"MoE: shared has {max(sizes[:2])} experts from {sizes[2]} to {sizes[3]} "
                    f"columns, expected one from {self.hidden_size} to {self.out_features}"
                )
        for name, shape in (
            ("router", (self.num_experts, self.hidden_size)),
            ("router_bias", (self.num_experts,)),
            ("router_norm", (self.hidden_size,)),
            ("latent_norm", (self._columns(),)),
        ):
            if name in buffers:
                float_format("MoE", f"the type of {name}", buffers[name].dtype)
                check_shape("MoE", name, buffers[name].shape, shape)
                check_device("MoE", name, buffers[name], up.device)
        table, routing = buffers.get("token_experts"), self.routing
        if table is not None and routing is not None:
            check_choice("MoE", "the type of token_experts", table.dtype, _INTEGERS)
            check_shape("MoE", "token_experts", table.shape, (*table.shape[:1], routing.top_k))
            check_device("MoE", "token_experts", table, up.device)
            _check_weighs_alone(routing)

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        if "latent_in" in self._modules:  # the router has tokens of another width
            return {key: each for key, each in options.items() if not key.startswith("router")}
        return options

    def _is_block(self) -> bool:
        """Whether a call takes more than the library's one."""
        return len(self._modules) + len(self._epsilons) > 0 or "token_experts" in self._buffers

    def router_logits(self, x: Tensor) -> Tensor:
        """The router's logits for x [..., H], as an FP32 tensor."""
        logits = self._exact_logits(x)
        return logits.to(x.dtype).float() if self._settings.get("round_logits") else logits

    def _exact_logits(self, x: Tensor) -> Tensor:
        router, bias = self._buffers.get("router"), self._buffers.get("router_bias")
        if router is None:
            raise ValueError("MoE: the layer has no router; build it with router=")
        self._check_tokens(x)
        if "router_norm" in self._epsilons:
            x = self._normalized("router_norm", x).to(x.dtype)
        if x.itemsize == 2 and "latent_in" not in self._modules:
            return self._run({"x": x, "last_stage": "router", "out_dtype": torch.float32})
        if x.itemsize == 2 and x.dtype == router.dtype:
            return gemm(x, router, **self._router_gemm_options())
        # Neither autocast nor TF32 touches FP64.
        logits = x.double() @ router.double().T
        return (logits if bias is None else logits + bias).float()

    def _router_gemm_options(self) -> dict[str, Any]:
        options = {name: self._settings[name] for name in _LAUNCH_OPTIONS if name in self._settings}
        return options | {"bias": self._buffers.get("router_bias"), "out_dtype": torch.float32}

    def _check_tokens(self, x: Tensor) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"MoE: x is a {type(x).__name__}, expected a Tensor for the router; pass logits "
                "with quantised tokens"
            )
        check_shape("MoE", "x", x.shape, (*x.shape[:-1], self.hidden_size))
        check_size("MoE", "x", x.shape)

    def _run_block(self, arguments: dict[str, Any]) -> Tensor:
        x, out, out_dtype = arguments["x"], arguments["out"], arguments.get("out_dtype")
        if not isinstance(x, Tensor) or arguments.get("rows") is not None:
            raise ValueError(
                "MoE: x is quantised or masked, expected plain tokens: this layer has a shared "
                "expert, projections or a norm of their own, or a table of token ids"
            )
        self._check_tokens(x)
        shape = (*x.shape[:-1], self.out_features)
        if out is not None and (out.shape != shape or out_dtype not in (None, out.dtype)):
            raise ValueError(
                f"MoE: out is {out.dtype} {list(out.shape)}, expected {out_dtype or out.dtype} "
                f"{list(shape)}"
            )
        if out is not None:
            check_device("MoE", "out", out, x.device)
            # The last step reads no tokens, so they may be overwritten.
            inputs = [(name, each) for name, each in arguments.items() if name not in ("x", "out")]
            check_out("MoE", out, [*inputs, *self.named_buffers()])
        dtype = (out_dtype or x.dtype) if out is None else out.dtype
        float_format("MoE", "out_dtype", dtype)
        padding = arguments.get("padding")
        y = self._from_latent(self._routed_sum(arguments), x.dtype)
        if "shared" in self._modules:
            y = y + self.shared._shared_sum(x)
        if padding is not None:
            y = y.masked_fill(padding.bool().view(*x.shape[:-1], 1), 0)
        return y.to(dtype) if out is None else out.copy_(y)

    def _routed_sum(self, arguments: dict[str, Any]) -> Tensor:
        """In FP32, and before latent_norm and latent_out."""
        arguments = self._with_choices(arguments)
        arguments |= self._to_latent(arguments["x"])
        return self._run(arguments | {"out": None, "out_dtype": torch.float32})

    def _with_choices(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Adds logits, or ids and weights, wherever the library cannot make them itself."""
        arguments = dict(arguments)
        x, token_ids = arguments["x"], arguments.pop("token_ids", None)
        table, routing = self._buffers.get("token_experts"), self.routing
        chosen = arguments.get("ids") is not None or arguments.get("weights") is not None
        if token_ids is not None and (chosen or table is None):
            raise ValueError(
                "MoE: token_ids has no effect with ids, or without token_experts; leave it out"
            )
        if chosen or routing is None:
            return arguments
        routes_apart = table is not None or "latent_in" in self._modules or len(self._epsilons) > 0
        if routes_apart and arguments["logits"] is None:
            arguments["logits"] = self.router_logits(x)
        if table is not None:
            if token_ids is None:
                raise ValueError("MoE: token_ids is missing, expected it for token_experts")
            logits = arguments.pop("logits")
            check_shape("MoE", "logits", logits.shape, (*x.shape[:-1], self.num_experts))
            ids, weights = _looked_up(table, token_ids, logits, routing)
            arguments |= {"logits": None, "ids": ids, "weights": weights}
        return arguments

    def _to_latent(self, x: Tensor) -> dict[str, Tensor]:
        """The routed experts' tokens, and any factor for each, as the library's arguments."""
        if "latent_in" not in self._modules:
            return {"x": x}
        if x.dtype != torch.float16:
            return {"x": self.latent_in(x)}
        tokens, divisor = _within_fp16(self.latent_in(x, out_dtype=torch.float32), self)
        return {"x": tokens, "token_scale": divisor}

    def _from_latent(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes and returns FP32. `dtype` is that of the tokens."""
        if "latent_out" not in self._modules:
            return y
        if "latent_norm" in self._epsilons:
            y = self._normalized("latent_norm", y)
        if dtype != torch.float16:
            return self.latent_out(y.to(dtype), out_dtype=torch.float32)
        y, divisor = _within_fp16(y, self.latent_out)
        y = self.latent_out(y, out_dtype=torch.float32)
        bias = self.latent_out._buffers.get("bias")
        return y * divisor if bias is None else y * divisor - bias * (divisor - 1)

    def _normalized(self, name: str, x: Tensor) -> Tensor:
        weight = self._buffers[name].float()
        return rms_norm(x.float(), weight.shape, weight, self._epsilons[name])

    def _shared_sum(self, x: Tensor) -> Tensor:
        """Runs this layer as the shared expert of another. Its router, if any, is its gate."""
        if "router" in self._buffers:
            return self(x, out_dtype=torch.float32)
        ids = x.new_zeros((*x.shape[:-1], 1), dtype=torch.int32)
        weights = x.new_ones(ids.shape, dtype=torch.float32)
        return self(x, ids=ids, weights=weights, out_dtype=torch.float32)

    def _prepare_parts(self, max_tokens: int, dtype: torch.dtype) -> None:
        parts: Any = self._modules
        if "shared" in parts:
            parts["shared"].warmup(max_tokens, dtype=dtype, out_dtype=torch.float32, top_k=1)
        router, routing = self._buffers.get("router"), self.routing
        x = torch.empty((max_tokens, self.hidden_size), dtype=dtype, device="meta")
        if "latent_in" in parts:
            written = torch.float32 if dtype == torch.float16 else dtype
            parts["latent_in"]._prepare(max_tokens, dtype, written)
            parts["latent_out"]._prepare(max_tokens, dtype, torch.float32)
            if router is not None and router.dtype == dtype:
                ask_gemm("prepare_gemm_or_fewer_rows", x, router, **self._router_gemm_options())
        table = self._buffers.get("token_experts")
        if table is not None and routing is not None:
            route(table.new_zeros((1, routing.top_k), dtype=torch.float32), _among_chosen(routing))


def fp16_divisor(largest: Tensor) -> Tensor:
    """The power of two that brings these magnitudes to between 2^14 and 2^15."""
    exponents = torch.frexp(largest.nan_to_num(1, 1)).exponent - 15
    return torch.exp2(exponents.clamp(min=-126).float())


def _within_fp16(rows: Tensor, reader: torch.nn.Module) -> tuple[Tensor, Tensor]:
    """FP32 rows in FP16, and what each was divided by so that it neither overflows nor vanishes."""
    divisor = fp16_divisor(rows.abs().amax(-1, keepdim=True))
    if "input_scale" in reader._buffers:  # larger values would leave the calibrated range
        divisor = divisor.clamp(min=1)
    return (rows / divisor).half(), divisor


def _among_chosen(routing: Routing) -> Routing:
    return replace(routing, bias=None, groups=1, top_groups=1)


def _looked_up(
    table: Tensor, token_ids: Tensor, logits: Tensor, routing: Routing
) -> tuple[Tensor, Tensor]:
    """The table's experts, and their weights by `routing`. An id out of range chooses none."""
    check_type("MoE", "token_ids", token_ids, Tensor)
    check_choice("MoE", "the type of token_ids", token_ids.dtype, _INTEGERS)
    if token_ids.numel() != logits.shape[:-1].numel():
        check_shape("MoE", "token_ids", token_ids.shape, logits.shape[:-1])
    token_ids = token_ids.reshape(logits.shape[:-1])
    rows = token_ids.clamp(0, len(table) - 1)
    ids = torch.where((rows == token_ids)[..., None], table[rows].long(), -1)
    columns = ids.clamp(0, logits.shape[-1] - 1)
    chosen = logits.gather(-1, columns).float().masked_fill(columns != ids, float("-inf"))
    order, weights = route(chosen, _among_chosen(routing))
    return ids.gather(-1, order.long().clamp(min=0)), weights


def _check_weighs_alone(routing: Routing) -> None:
    """_looked_up() needs weights that do not depend on the logits of experts not chosen."""
    logits = -torch.arange(routing.top_k + 1, dtype=torch.float32, device="cpu") / routing.top_k
    among_all, alone = (route(each, _among_chosen(routing))[1] for each in (logits, logits[:-1]))
    if not torch.allclose(among_all, alone, rtol=1e-4):
        raise ValueError(
            f"MoE: routing is {routing.method}, whose weights depend on experts that are not "
            "chosen; expected another with token_experts"
        )
