"""Losses, gradients, windows and products."""

import numpy as np
import torch.nn.functional as F

import numtoolkit as nt

from .subject import Subject, bfloat16, normal


def distillation(student, teacher):
    log_q = F.log_softmax(student.float() / 2.0, dim=-1)
    log_p = F.log_softmax(teacher.float() / 2.0, dim=-1)
    loss = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return (loss * 4.0).to(student.dtype)


def distillation_kernel(fault, student, teacher):
    if fault == "arguments swapped":
        student, teacher = teacher, student
    s, t = ((x - x.max(1, keepdims=True)) * 0.5 for x in (student, teacher))
    s_total, t_total = (np.exp(x).sum(1, keepdims=True) for x in (s, t))
    terms = np.exp(t) / t_total * (t - s + np.log(s_total / t_total))
    if fault == "tail of the vocabulary skipped":
        terms = terms[:, : terms.shape[1] // 128 * 128]
    return terms.sum(1) * (2 if fault == "temperature not squared" else 4)


def batch_norm(x, weight, bias):
    return F.batch_norm(x.float(), None, None, weight.float(), bias.float(), True).to(x.dtype)


def batch_norm_gradient_kernel(fault, x, weight, bias, grad_output):
    rows, dy = (np.moveaxis(a, 1, -1).reshape(-1, len(weight)) for a in (x, grad_output))
    centred = rows - rows.mean(0)
    count = len(rows) - (fault == "variance over n - 1")
    rstd = 1 / np.sqrt((centred * centred).sum(0) / count + 1e-5)
    normed = centred * rstd
    dweight, dbias = (dy * normed).sum(0), dy.sum(0)
    mean_dy = 0 if fault == "mean of dy left out" else dbias / len(rows)
    dx = weight * rstd * (dy - mean_dy - normed * dweight / len(rows))
    if fault == "narrow total for the bias":
        dbias = np.zeros_like(dbias)
        for row in dy:
            dbias = bfloat16(dbias + row)
    dx = dx.reshape(len(x), -1, len(weight)).swapaxes(1, 2)
    return {"x": dx, "weight": dweight, "bias": dbias}


def average_pool(x):
    return F.avg_pool2d(x.float(), 3, stride=2, padding=1, count_include_pad=False).to(x.dtype)


def average_pool_kernel(fault, x):
    out = np.zeros((*x.shape[:2], (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2), np.float32)
    if fault == "channels last":
        x = np.moveaxis(x.reshape(len(x), *x.shape[2:], -1), -1, 1)
    for i, j in np.ndindex(out.shape[2:]):
        window = x[..., max(2 * i - 1, 0) : 2 * i + 2, max(2 * j - 1, 0) : 2 * j + 2]
        count = 9 if fault == "padding counted" else window[0, 0].size
        out[..., i, j] = window.sum((2, 3)) / count
    return out


def upsample(x, weight, bias):
    return F.conv_transpose1d(x.float(), weight.float(), bias.float(), 2, 1).to(x.dtype)


def upsample_kernel(fault, x, weight, bias):
    length, taps = x.shape[2], weight.shape[2]
    full = np.zeros((len(x), len(bias), 2 * length - 2 + taps), np.float32)
    for tap in range(taps):
        part = weight[..., -1 - tap if fault == "taps reversed" else tap].T @ x
        target = full[..., tap : tap + 2 * length - 1 : 2]
        target[:] = part if fault == "overlaps overwritten" else target + part
    return (full[..., :-2] if fault == "padding not cropped" else full[..., 1:-1]) + bias[:, None]


def lora(x, weight, down, up):
    scaling = 16 / down.shape[0]
    update = x.float() @ down.float().T @ up.float().T
    return (x.float() @ weight.float().T + update * scaling).to(x.dtype)


def lora_kernel(fault, x, weight, down, up):
    base = 0
    for start in range(0, x.shape[1], 64):
        end = start + (80 if fault == "splits of K overlap" else 64)
        part = x[:, start:end] @ weight[:, start:end].T
        base = base + (bfloat16(part) if fault == "narrow parts of split K" else part)
    update, scaling = x @ (up @ down).T, 16 / len(down)
    if fault == "scale on the sum":
        return (base + update) * scaling
    return base + update * (16 if fault == "alpha not divided by the rank" else scaling)


SUBJECTS = {
    "KL divergence": Subject(
        distillation,
        distillation_kernel,
        lambda rng: {name: rng.normal(0, 3, (48, 300)) for name in ("student", "teacher")},
        {
            "arguments swapped": "wrong_step wrong_layout",
            "tail of the vocabulary skipped": "dropped_elements",
            "temperature not squared": "wrong_scale",
        },
    ),
    "batch norm's gradient": Subject(
        nt.backward(batch_norm),
        batch_norm_gradient_kernel,
        lambda rng: normal(rng, x=(4, 32, 12), weight=32, bias=32, grad_output=(4, 32, 12)),
        {
            "variance over n - 1": "wrong_scale",
            "mean of dy left out": "missing_step",
            "narrow total for the bias": "narrow_accumulator",
        },
    ),
    "average pooling": Subject(
        average_pool,
        average_pool_kernel,
        lambda rng: normal(rng, x=(2, 6, 13, 15)),
        {
            "padding counted": "extra_elements wrong_scale bad_identity",
            "channels last": "wrong_layout",
        },
    ),
    "transposed convolution": Subject(
        upsample,
        upsample_kernel,
        lambda rng: normal(rng, x=(2, 12, 25), weight=(12, 8, 4), bias=8),
        {
            "taps reversed": "wrong_layout",
            "overlaps overwritten": "dropped_elements",
            "padding not cropped": "wrong_layout",
        },
    ),
    "LoRA": Subject(
        lora,
        lora_kernel,
        lambda rng: (
            normal(rng, x=(20, 256), weight=(48, 256))
            | {"down": rng.normal(0, 0.3, (8, 256)), "up": rng.normal(0, 0.3, (48, 8))}
        ),
        {
            "splits of K overlap": "extra_elements",
            "narrow parts of split K": "narrow_accumulator narrow_intermediate",
            "scale on the sum": "wrong_step wrong_scale",
            "alpha not divided by the rank": "wrong_scale missing_step",
        },
    ),
}
