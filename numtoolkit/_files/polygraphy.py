"""Polygraphy's `--save-inputs` and `--save-outputs`: JSON around base64 `.npy` or `.pt` files."""

import json
import re
from base64 import b64decode
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._files import archive, npy, pytorch
from numtoolkit._files.buffers import Tensors, parsing

TAG = re.compile(rb'"(?:polygraphy_class|__polygraphy_encoded_\w+|lst)"\s*:|"k05VTVBZ')


def read(data: memoryview) -> Tensors:
    """Names are `runner.iteration.tensor`, less the runner or iteration if there is only one."""
    tensors: Tensors = {}
    with parsing("Polygraphy's JSON"):
        saved = json.loads(bytes(data))
        runs = saved["lst"] if isinstance(saved, dict) and "lst" in saved else [("", saved)]
        runners = [runner for runner, _ in runs]
        for position, (runner, iterations) in enumerate(runs):
            if runners.count(runner) > 1:
                runner = f"{runner}-{position}"
            iterations = iterations if isinstance(iterations, list) else [iterations]
            for index, iteration in enumerate(iterations):
                levels = (runner, runs), (index, iterations)
                prefix = "".join(f"{label}." for label, among in levels if len(among) > 1)
                for name, encoded in _by_name(iteration).items():
                    tensors[prefix + name] = partial(_array, encoded.get("values", encoded))
    return tensors


def _by_name(iteration: dict[str, Any]) -> dict[str, Any]:
    if not any("polygraphy_" in key for key in iteration):
        return iteration  # a plain feed dict
    return iteration.get("outputs", {"": iteration})


def _array(encoded: Any) -> np.ndarray:
    with parsing("An encoded array"):
        text = encoded["array"] if "array" in encoded else encoded["tensor"]
        is_latin = text.startswith(("\x93NUMPY", "PK\x03"))  # as early releases wrote
        data = memoryview(text.encode("latin-1") if is_latin else b64decode(text, validate=True))
        if data[:4] not in archive.SIGNATURES:
            return npy.array(data)
        (fetch,) = pytorch.read_archive(data).values()
    return fetch()
