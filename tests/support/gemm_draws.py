"""Random GEMM calls for the property test, each with the oracle's answer."""

import itertools
import math
from dataclasses import dataclass

import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, Guards, assert_quantized_layer_close, assert_rows_close, is_poison
from problems import ALL_PAIRS, K_STEP, Pair, random_tokens, random_weights, wrap

BATCH_KINDS = ("dense", "batched", "broadcast", "masked", "list", "counts", "shared", "tiles")
ACTIVATIONS = (None, None, None, "swiglu", "swiglu", "geglu", "geglu_tanh", "gelu", "relu2")
FLOAT_OUTPUTS = (torch.bfloat16, torch.float16, torch.float32)
QUANTIZED_OUTPUTS = ("fp8", "fp8_row", "fp8_group", "mxfp8", "mxfp4", "nvfp4")
LAYOUTS = ("packed", "packed", "packed", "row_major", "column_major", "block_major", "shuffled")


@dataclass(frozen=True)
class Variant:
    """The choices that select a kernel. Several draws share them, and so its compilation."""

    pair: Pair
    layout: str
    activation: str | None
    output: torch.dtype | str
    fast_accum: bool

    @staticmethod
    def draw(random, index):
        pair = ALL_PAIRS[index * 7 % len(ALL_PAIRS)]
        outputs = random.choices([[pair.dtype], FLOAT_OUTPUTS, QUANTIZED_OUTPUTS], [2, 1, 1])[0]
        fast_accum = pair.tokens in ("fp8", "fp8_row") and random.random() < 0.3
        choices = (random.choice(each) for each in (LAYOUTS, ACTIVATIONS, outputs))
        return Variant(pair, *choices, fast_accum)

    def lay_out(self, weights):
        if self.layout == "packed":
            return nm.pack(weights, act_format=self.pair.act_format)
        if self.layout == "shuffled":
            tiled = self.pair.weights in K_STEP
            return nm.layouts.convert(
                weights, shuffle=32, scale_layout="128x4" if tiled else "linear"
            )
        return nm.layouts.convert(weights, layout=self.layout)


def _size(random, step, largest):
    """Often just at or around a multiple of a tile."""
    size = random.randint(24, largest)
    if random.random() < 0.5:
        size = max(size // 64, 1) * 64 + random.choice((-step, 0, 0, step))
    return max(size // step * step, math.ceil(24 / step) * step)


class Batches:
    """Which rows of x meet which weights. Rows count through all the batches of x and of out."""

    def __init__(self, random, device, most_rows):
        def on_device(numbers):
            return torch.tensor(numbers, dtype=torch.int32, device=device)

        self.kind = kind = random.choice(BATCH_KINDS)
        self.count = 1 if kind == "dense" else random.randint(1, 6)
        most = random.choice((1, 9, most_rows // 4, most_rows))
        self.rows = [random.choice((0, most, random.randint(0, most))) for _ in range(self.count)]
        self.rows[random.randrange(self.count)] = most
        self.arguments, self.options = (), {}
        self.writes_every_row = kind not in ("masked", "tiles")

        if kind in ("dense", "batched", "broadcast", "masked"):
            self.out_shape = (most,) if kind == "dense" else (self.count, most)
            self.x_shape = (most,) if kind == "broadcast" else self.out_shape
            self.starts = [batch * most for batch in range(self.count)]
            if kind == "masked":
                self.arguments = (on_device(self.rows),)
            else:
                self.rows = [most] * self.count
            self.source = torch.arange(self.count * most, device=device) % math.prod(self.x_shape)
            return

        tile = random.choice((4, 8, 32, 128) if kind == "tiles" else (1, 1, 8, 128))
        spans = [math.ceil(rows / tile) * tile for rows in self.rows]
        *self.starts, end = itertools.accumulate(spans, initial=0)
        total = end + (0 if kind == "shared" else random.choice((0, 2 * tile)))
        self.x_shape = self.out_shape = (total,)
        self.source = torch.arange(total, device=device)
        if kind == "tiles":
            tiles = [
                (batch, min(row + tile, start + rows))
                for batch, (start, rows) in enumerate(zip(self.starts, self.rows, strict=True))
                for row in range(start, start + rows, tile)
            ]
            stale = [(0, total)] * ((total - end) // tile)
            tables = (on_device(column) for column in zip(*tiles, *stale, strict=True))
            self.arguments = (nm.stages.Tiles(tile, *tables, on_device([len(tiles)])),)
        else:
            self.arguments = (on_device(self.rows) if kind == "counts" else self.rows,)
            self.options["row_alignment"] = tile
        if kind == "shared":
            self.x_shape, self.options["shared_x"] = (most,), True
            self.source = torch.cat([torch.arange(span, device=device) for span in spans])
        elif random.random() < 0.5:
            self.x_shape = (random.randint(1, 2 * most),)
            self.source = torch.randint(self.x_shape[0], (total,), device=device)
            self.options["route"] = self.source.int()


class Draw:
    def __init__(self, random, variant, device):
        self.variant, self.device, pair = variant, device, variant.pair
        small = device == "cpu"
        self.batches = batches = Batches(random, device, 24 if small else 300)
        n_step = {"shuffled": 32, "column_major": 2}.get(variant.layout, 1)
        self.n = _size(random, max(n_step, K_STEP.get(variant.output, 1)), 140 if small else 600)
        k_step = 256 if variant.layout == "block_major" else pair.k_step
        self.k = _size(random, k_step, 300 if small else random.choice((300, 2500)))
        self.x = random_tokens(*batches.x_shape, self.k, format=pair.tokens, device=device)

        leading = () if batches.kind == "dense" else (batches.count,)
        prefixes = ("", "gate_") if "glu" in (variant.activation or "") else ("",)
        self.weights = {
            prefix: random_weights(*leading, self.n, self.k, format=pair.weights, device=device)
            for prefix in prefixes
        }
        shapes = {"token_scale": batches.x_shape, "output_scale": (batches.count,)}
        for prefix, name in itertools.product(prefixes, ("bias", "channel_scale")):
            shapes[prefix + name] = random.choice(((self.n,), (*leading, self.n)))
        self.vectors = {
            name: torch.rand(shape, device=device) + (-0.5 if "bias" in name else 0.5)
            for name, shape in shapes.items()
            if random.random() < 0.4
        }
        self.constants = {}
        if len(prefixes) == 2 and random.random() < 0.5:
            self.constants = {"alpha": 1.702, "beta": 1.0, "limit": 2.0}

        self.options = batches.options | self.vectors
        if variant.activation:
            self.options["activation"] = nm.Activation(variant.activation, **self.constants)
        if "gate_" in self.weights:
            self.options["gate"] = variant.lay_out(self.weights["gate_"])
        if variant.fast_accum:
            self.options["fast_accum"] = True
        self.arguments = (self.x, variant.lay_out(self.weights[""]), *batches.arguments)
        self.global_scale = {"fp8": 0.25, "nvfp4": 0.04}.get(variant.output)

    def __str__(self):
        batches = self.batches
        return (
            f"{self.variant}\n{batches.kind} batches of {batches.rows} rows from {batches.starts}, "
            f"x {list(self.x.shape)}, n={self.n}, options {sorted(self.options)} {self.constants}"
        )

    def _vector(self, name, batch, default):
        vector = self.vectors.get(name)
        if vector is None:
            return default
        return (vector[batch] if vector.dim() == 2 or name == "output_scale" else vector).double()

    def expected(self):
        """The output's rows, and which of them a batch owns."""
        batches = self.batches
        x = oracle.values(self.x).reshape(-1, self.k)
        if "token_scale" in self.vectors:
            x = x * self.vectors["token_scale"].reshape(-1, 1)
        weights = {p: oracle.values(w).reshape(-1, self.n, self.k) for p, w in self.weights.items()}
        want = x.new_zeros(math.prod(batches.out_shape), self.n)
        owned = torch.zeros(len(want), dtype=torch.bool, device=self.device)
        for batch, (start, rows) in enumerate(zip(batches.starts, batches.rows, strict=True)):
            span = slice(start, start + rows)
            sums = {
                prefix: x[batches.source[span]] @ matrices[batch].T
                * self._vector(prefix + "channel_scale", batch, 1)
                + self._vector(prefix + "bias", batch, 0)
                for prefix, matrices in weights.items()
            }  # fmt: skip
            result = sums[""]
            if name := self.variant.activation:
                result = oracle.activate(name, sums.get("gate_"), result, **self.constants)
            want[span], owned[span] = result * self._vector("output_scale", batch, 1), True
        return want, owned

    def _output(self, guards):
        shape, output = (*self.batches.out_shape, self.n), self.variant.output
        if isinstance(output, torch.dtype):
            return guards.empty(shape, output)
        like = oracle.quantize(torch.ones(shape, device=self.device), output, self.global_scale)
        data, scales = (t if t is None else guards.empty(t.shape, t.dtype) for t in like[1:3])
        return wrap(like._replace(data=data, scales=scales))

    def check(self, choose_config):
        __tracebackhide__ = True
        function = nm.grouped_gemm if self.batches.arguments else nm.gemm
        with Guards(self.device) as guards:
            out = self._output(guards)
            options = self.options | {"out": out}
            options["config"] = choose_config(nm.stages.gemm_configs(*self.arguments, **options))
            scratch_bytes = nm.stages.gemm_workspace_bytes(*self.arguments, **options)
            function(*self.arguments, workspace=guards.workspace(scratch_bytes), **options)

        context = f"config {options['config']}"
        want, owned = self.expected()
        got = oracle.values(out).reshape(want.shape)
        if not self.batches.writes_every_row:
            codes = out.data.view(torch.uint8).flatten(0, -2)
            assert is_poison(codes[~owned]), f"wrote rows that no batch owns; {context}"
            got = torch.where(owned[:, None], got, 0)
        if isinstance(out, nm.QTensor):
            rounded = oracle.round_trip(want, out.format, self.global_scale)
            assert_quantized_layer_close(got, want, rounded, context)
            return
        bound = self.variant.pair.gemm_bound(self.variant.fast_accum)
        bound = max(bound, GEMM_BOUND) if out.dtype == torch.bfloat16 else bound
        # Each activation multiplies two results, and each of those may be off by the bound.
        assert_rows_close(got, want, bound * (2 if self.variant.activation else 1), context)
