"""Kernels in plain NumPy, each with at most one fault planted. None of the package is used."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
ORDERS = ("numpy", "tree", "serial", "lanes", "warps", "blocked", "shuffled")


def add_in_order(terms, dtype):
    total = np.zeros(terms.shape[:-1], dtype)
    for term in np.moveaxis(terms, -1, 0):
        total = (total.astype(F64) + term.astype(F64)).astype(dtype)
    return total


def add_as_tree(terms, dtype):
    width = 1 << max(terms.shape[-1] - 1, 0).bit_length()
    level = in_groups(terms, width)[..., 0, :].astype(dtype)
    while (half := level.shape[-1] // 2) > 0:
        level = level[..., :half] + level[..., half:]
    return level[..., 0]


def in_groups(terms, size):
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % size)]
    return np.pad(terms, padding).reshape(*terms.shape[:-1], -1, size)


def add(terms, dtype, order, width):
    if order == "numpy":
        return np.ascontiguousarray(terms).sum(-1, dtype=dtype)
    if order == "tree":
        return add_as_tree(terms, dtype)
    if order == "shuffled":
        terms = np.random.default_rng(width).permuted(terms, axis=-1)
    if order in ("serial", "shuffled"):
        return add_in_order(terms, dtype)
    if order == "blocked":
        return add_in_order(add_in_order(in_groups(terms, width), dtype), dtype)
    lanes = add_in_order(in_groups(terms, width).swapaxes(-1, -2), dtype)
    if order == "lanes":
        return add_as_tree(lanes, dtype)
    return add_in_order(add_as_tree(in_groups(lanes, 32), dtype), dtype)


def truncate(values, dtype):
    nearest = values.astype(dtype)
    overshot = np.abs(nearest.astype(F64)) > np.abs(values.astype(F64))
    bits = nearest.view(f"u{nearest.itemsize}")
    return np.asarray(bits - overshot.astype(bits.dtype)).view(dtype)


@dataclass
class Kernel:
    """Ops over the last axis. `fault` names the one mistake, and `tile` sizes it."""

    fault: str | None = None
    order: str = "tree"
    width: int = 64
    tile: int = 128
    narrow: type = F16
    reciprocal: bool = False

    def __call__(self, op, **inputs):
        stored = next(iter(inputs.values())).dtype
        self.working = F64 if stored == F64 else F32
        self.length = inputs["a"].shape[-1] if op == "matmul" else self.first(inputs).shape[-1]
        with np.errstate(all="ignore"):
            loaded = {name: self.load(name, tensor) for name, tensor in inputs.items()}
            return self.store(np.asarray(getattr(self, f"op_{op}")(**loaded)), stored)

    def first(self, inputs):
        return next(iter(inputs.values()))

    def load(self, name, tensor):
        if name in ("x", "dy", "a"):
            if self.fault == "column_major":
                tensor = tensor.reshape(tensor.shape[::-1]).T
            elif self.fault == "offset":
                tensor = np.roll(tensor, -(self.tile % 7 + 1))
            elif self.fault == "other_16_bits":
                tensor = tensor.view(F16 if tensor.dtype == BF16 else BF16)
        tensor = tensor.astype(self.working)
        return (
            tensor.astype(self.narrow).astype(self.working)
            if self.fault == "narrow_input"
            else tensor
        )

    def store(self, result, stored):
        if result.dtype.kind == "i":
            return result
        if self.fault == "scaled":
            result = result * self.working(1.25)
        output = truncate(result, stored) if self.fault == "truncating" else result.astype(stored)
        if self.fault == "unwritten":
            size = output.shape[-1]
            output[..., size - (size % self.tile if size > self.tile else size // 2) :] = 0
        return output

    def step(self, value):
        is_narrow = self.fault in ("narrow_steps", "narrow_everything")
        return value.astype(self.narrow).astype(self.working) if is_narrow else value

    def covered(self, terms):
        if self.fault == "partial_tile":
            return terms[..., : self.length - self.length % self.tile]
        if self.fault == "last_element":
            return terms[..., :-1]
        if self.fault == "lane":
            return terms[..., np.arange(self.length) % 32 != self.tile % 29]
        if self.fault == "twice":
            return np.concatenate([terms, terms[..., : self.tile]], -1)
        return terms

    def sum(self, function, *rows):
        """The sum of `function` of some inputs, so that a fault can load what is not there."""
        extra = -self.length % self.tile
        if self.fault == "zero_padding":
            rows = [np.concatenate([r, np.zeros_like(r[..., :extra])], -1) for r in rows]
        elif self.fault == "overrun":
            after = [np.roll(r, -self.length)[..., :extra] for r in rows]
            rows = [np.concatenate(pair, -1) for pair in zip(rows, after, strict=True)]
        is_narrow = self.fault in ("narrow_sum", "narrow_everything")
        dtype = self.narrow if is_narrow else self.working
        total = add(self.covered(function(*rows)), dtype, self.order, self.width)
        return total.astype(self.working)[..., None]

    def max(self, x):
        if self.fault == "runner_up":
            return np.where(x == x.max(-1, keepdims=True), -np.inf, x).max(-1, keepdims=True)
        largest = np.fmax.reduce if self.fault == "skips_nan" else np.max
        start = 0 if self.fault == "starts_at_zero" else -np.inf
        return largest(self.covered(x), axis=-1, keepdims=True, initial=start)

    def shift(self, x):
        return 0 * x[..., :1] if self.fault == "no_maximum" else x.max(-1, keepdims=True)

    def exp(self, x):
        if self.fault != "rough_exp":
            return self.step(np.exp(x))
        whole, part = np.divmod(x.astype(F64) / np.log(2), 1)
        return ((1 + part * (0.6565 + 0.3435 * part)) * 2**whole).astype(self.working)

    def divide(self, a, b):
        return self.step(a * (1 / b) if self.reciprocal else a / b)

    def average(self, function, *rows):
        count = {
            "n_minus_one": self.length - 1,
            "padded_count": -(-self.length // self.tile) * self.tile,
        }
        return self.divide(
            self.sum(function, *rows), self.working(count.get(self.fault, self.length))
        )

    def op_sum(self, x):
        return self.sum(lambda v: v, x)[..., 0]

    def op_mean(self, x):
        return self.average(lambda v: v, x)[..., 0]

    def op_norm1(self, x):
        return self.sum(np.abs, x)[..., 0]

    def op_norm2(self, x):
        return np.sqrt(self.sum(lambda v: self.step(v * v), x))[..., 0]

    def op_max(self, x):
        return self.max(x)[..., 0]

    def op_min(self, x):
        return -self.max(-x)[..., 0]

    def op_absmax(self, x):
        return self.max(np.abs(x))[..., 0]

    def op_argmax(self, x):
        if self.fault == "last_tie":
            return x.shape[-1] - 1 - x[..., ::-1].argmax(-1)
        return ((x == self.max(x)) | (np.isnan(x) & np.isnan(self.max(x)))).argmax(-1)

    def exponentials(self, x):
        shift = self.shift(x)
        return shift, self.sum(lambda v: self.exp(self.step(v - shift)), x)

    def op_softmax(self, x):
        shift, total = self.exponentials(x)
        return self.divide(self.exp(self.step(x - shift)), self.step(total))

    def op_log_softmax(self, x):
        if self.fault == "textbook":
            return np.log(self.op_softmax(x))
        shift, total = self.exponentials(x)
        return self.step(x - shift) - self.step(np.log(total))

    def op_logsumexp(self, x):
        shift, total = self.exponentials(x)
        return (shift + self.step(np.log(total)))[..., 0]

    def op_softmax_grad(self, dy, y):
        total = self.step(self.sum(lambda a, b: self.step(a * b), dy, y))
        return (
            self.step(dy * y) - self.step(y * total)
            if self.reciprocal
            else y * self.step(dy - total)
        )

    def op_log_softmax_grad(self, dy, y):
        return dy - self.step(self.exp(y) * self.step(self.sum(lambda v: v, dy)))

    def moments(self, x):
        mean = self.divide(self.sum(lambda v: v, x), self.working(self.length))
        if self.fault == "textbook":
            return mean, self.average(np.square, x) - mean * mean
        return mean, self.average(lambda v: self.step(np.square(self.step(v - mean))), x)

    def op_var(self, x):
        return self.moments(x)[1][..., 0]

    def op_layer_norm(self, x, weight, bias):
        mean, variance = self.moments(x)
        return self.divide(self.step(x - mean), np.sqrt(variance + 1e-5)) * weight + bias

    def op_rms_norm(self, x, weight):
        return self.divide(x, np.sqrt(self.average(np.square, x) + 1e-5)) * weight

    def op_matmul(self, a, b):
        return self.sum(np.multiply, *np.broadcast_arrays(a[:, None], b.T[None]))[..., 0]


SUMS = ("sum", "mean", "norm1", "norm2", "var", "logsumexp")
ROWS = ("softmax", "log_softmax", "softmax_grad", "log_softmax_grad", "layer_norm", "rms_norm")
SELECTIONS = ("max", "min", "absmax", "argmax")
ADDING = (*SUMS, *ROWS, "matmul")
EXPONENTIAL = ("softmax", "log_softmax", "logsumexp")

# For each planted fault: the ops that it applies to, and the causes that describe it.
FAULTS = {
    "narrow_sum": (ADDING, {"narrow_accumulator"}),
    "narrow_everything": (ROWS, {"narrow_accumulator", "narrow_intermediate"}),
    "narrow_steps": ((*ROWS, "norm2", "var"), {"narrow_intermediate"}),
    "narrow_input": ((*ADDING, "max"), {"narrow_intermediate"}),
    "rough_exp": (("softmax", "log_softmax_grad"), {"approximate_function"}),
    "textbook": (("log_softmax", "var", "layer_norm"), {"unstable_formula"}),
    "truncating": (ADDING, {"rounding_mode"}),
    "skips_nan": (SELECTIONS, {"nan_dropped"}),
    "last_tie": (("argmax",), {"tie_order"}),
    "no_maximum": (EXPONENTIAL, {"intermediate_overflow"}),
    "partial_tile": ((*ADDING, *SELECTIONS), {"dropped_elements"}),
    "last_element": (ADDING, {"dropped_elements"}),
    "lane": ((*ADDING, *SELECTIONS), {"dropped_elements"}),
    "twice": (ADDING, {"extra_elements"}),
    "overrun": ((*SUMS, *ROWS), {"extra_elements"}),
    "zero_padding": ((*EXPONENTIAL, "var", "layer_norm"), {"bad_identity", "extra_elements"}),
    "starts_at_zero": (("max", "min", "argmax"), {"bad_identity"}),
    "runner_up": (SELECTIONS, {"runner_up"}),
    "column_major": ((*ADDING, *SELECTIONS), {"wrong_layout"}),
    "offset": ((*ADDING,), {"wrong_layout"}),
    "scaled": ((*ADDING, "max"), {"wrong_scale"}),
    "n_minus_one": (("mean", "var", "layer_norm", "rms_norm"), {"wrong_scale"}),
    "padded_count": (("mean", "var", "layer_norm", "rms_norm"), {"wrong_scale"}),
    "other_16_bits": ((*ADDING, "max"), {"wrong_format"}),
    "unwritten": ((*ADDING, "max"), {"unwritten_output"}),
}


def draw(op, fault, seed, most_tiles=11):
    """A random kernel with this fault, and inputs on which the fault can show."""
    rng = np.random.default_rng([seed, *op.encode(), *str(fault).encode()])
    pick = lambda *choices: choices[rng.integers(len(choices))]  # noqa: E731
    dtypes = {
        **dict.fromkeys(("truncating", "other_16_bits", "narrow_everything"), (F16, BF16)),
        **dict.fromkeys(("narrow_input",), (F32, F64)),
        **dict.fromkeys(("textbook", "rough_exp", "n_minus_one", "last_element"), (F32,)),
    }
    dtype = pick(*dtypes.get(fault, (F16, BF16, F32, F32, F64) if fault else (F32, F32, F16, BF16)))
    narrow = {F32: pick(F16, BF16), F64: F32}.get(dtype, dtype)
    tile = pick(16, 32, 64, 128)
    length = int(rng.integers(2, most_tiles + 1)) * tile + int(rng.integers(1, tile))
    length = length if fault else pick(length, length, int(rng.integers(1, 40)), 8 * length)
    orders = ORDERS if length < 1000 else [o for o in ORDERS if o not in ("serial", "shuffled")]
    kernel = Kernel(fault, pick(*orders), pick(32, 64, 128, 256), tile, narrow, pick(True, False))

    rows = int(rng.integers(3, 9)) if op in ROWS else int(rng.integers(8, 40))
    rows *= 8 if op in SELECTIONS else 1
    scale = pick(1, 1, 0.1, 3)
    x = (
        rng.normal(size=(rows, length)) * scale
        if rng.random() < 0.7
        else rng.random((rows, length))
    )
    if fault == "no_maximum":
        x = x * 5 + pick(1, -1) * (800 if dtype == F64 else 130)
    elif fault == "textbook":
        x = rng.normal(size=x.shape) * 40 if op == "log_softmax" else x + 3000 * x.std()
    elif fault == "starts_at_zero":
        x = (
            (np.abs(x) + 1)
            * (1 if op == "min" else -1)
            * np.where(np.arange(rows) % 3, 1, -1)[:, None]
        )
    elif fault == "skips_nan":
        x[np.arange(0, rows, 3), rng.integers(length, size=len(range(0, rows, 3)))] = np.nan
    elif fault == "last_tie":
        x = np.round(x * 2).clip(None, 1)
    elif fault == "zero_padding" and op in ("var", "layer_norm"):
        x = x + 2

    if op == "matmul":
        inputs = {"a": x[:12], "b": rng.normal(size=(length, 9))}
    elif op.endswith("_grad"):
        logits = rng.normal(size=x.shape)
        y = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        inputs = {
            "dy": x,
            "y": pick(np.log(y) if op.startswith("log") else y, rng.uniform(-1, 1, x.shape)),
        }
    else:
        inputs = {"x": x}
        if op.endswith("_norm"):
            inputs["weight"] = rng.normal(1, 0.2, length)
        if op == "layer_norm":
            inputs["bias"] = rng.normal(0, 0.2, length)
    return kernel, {name: tensor.astype(dtype) for name, tensor in inputs.items()}
