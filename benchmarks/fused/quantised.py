"""Quantising and dequantising."""

import ml_dtypes
import numpy as np
import torch

from .subject import Subject, normal

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def mxfp4_dequantise(packed, scales):
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1)
    blocks = torch.tensor(E2M1)[codes.long()].unflatten(1, (-1, 32))
    return (blocks * torch.exp2(scales.float() - 127).unsqueeze(-1)).flatten(1)


def mxfp4_dequantise_kernel(fault, packed, scales):
    row, column = np.indices((len(packed), 2 * packed.shape[1]))
    high = (column + (fault == "nibbles swapped")) % 2
    codes = (packed[row, column // 2] >> 4 * high & 15).astype(np.uint8)
    block = column // 32 * (fault != "first block's scale for all")
    if fault == "scales read as swizzled":
        exponent = scales.ravel()[row % 32 * 16 + row // 32 * 4 + block]
    else:
        exponent = scales[row, block]
    bias = 128 if fault == "exponent bias of 128" else 127
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return np.ldexp(values, exponent.astype(np.int32) - bias)


def int8_quantise(x):
    groups = x.float().unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    codes = (groups / scale).round().clamp(-128, 127).to(torch.int8)
    return {"codes": codes.flatten(-2), "scale": scale.squeeze(-1).to(x.dtype)}


def int8_quantise_kernel(fault, x):
    groups = x.reshape(-1, 32)
    top = (groups if fault == "maximum without abs" else np.abs(groups)).max(1, keepdims=True)
    step = np.maximum(top, 1e-10) / 127
    whole = np.trunc if fault == "truncation" else np.rint
    codes = np.clip(whole(groups / step), -128, 127).astype(np.int8)
    scale = 1 / step if fault == "scale stored inverted" else step
    return {"codes": codes.reshape(x.shape), "scale": scale.reshape(len(x), -1)}


def embedding_bag(table, scale, zero, ids):
    rows = (table[ids].float() - zero[ids].float()[..., None]) * scale[ids].float()[..., None]
    return rows.sum(1).to(scale.dtype)


def embedding_bag_kernel(fault, table, scale, zero, ids):
    if fault == "bytes read as signed":
        table = table.view(np.int8)
    out = np.zeros((len(ids), table.shape[1]), np.float32)
    for (bag, _), row in np.ndenumerate(ids):
        offset = int(zero[row]) + (fault == "zero point off by one")
        out[bag] += scale[row] * (table[row].astype(np.float32) - offset)
    return out


SUBJECTS = {
    "MXFP4 dequantising": Subject(
        mxfp4_dequantise,
        mxfp4_dequantise_kernel,
        lambda rng: {
            "packed": rng.integers(0, 256, (128, 64), np.uint8),
            "scales": rng.integers(121, 131, (128, 4), np.uint8),
        },
        {
            "nibbles swapped": "wrong_layout",
            "first block's scale for all": "wrong_layout",
            "scales read as swizzled": "wrong_layout",
            "exponent bias of 128": "wrong_scale",
        },
    ),
    "int8 quantising": Subject(
        int8_quantise,
        int8_quantise_kernel,
        lambda rng: normal(rng, x=(16, 128)),
        {
            "truncation": "rounding_mode",
            "maximum without abs": "missing_step",
            "scale stored inverted": "wrong_scale wrong_step",
        },
    ),
    "8-bit embedding bag": Subject(
        embedding_bag,
        embedding_bag_kernel,
        lambda rng: {
            "table": rng.integers(0, 256, (50, 32), np.uint8),
            "scale": rng.uniform(0.005, 0.02, 50),
            "zero": rng.integers(110, 146, 50, np.uint8),
            "ids": rng.integers(0, 50, (16, 6)),
        },
        {"bytes read as signed": "wrong_format", "zero point off by one": "wrong_scale"},
    ),
}
