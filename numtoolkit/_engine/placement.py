"""Choose where a pass runs: wherever it will be done sooner."""

import importlib.util
import os
import sys
from collections.abc import Hashable
from functools import cache

import numpy as np

from numtoolkit._engine.plans import PRODUCTS_AN_ELEMENT
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import device_number, has_gpu, is_resident, suits_xla
from numtoolkit._errors import InputError

DEVICE_VARIABLE = "NUMTOOLKIT_DEVICE"

# Rough costs in seconds, from docs/performance.md. Only their order of magnitude matters.
_START_JAX = 3.0
_COMPILE = 1.5
_LAUNCH = 1e-3
_UPLOAD_PER_BYTE = 1e-10
_HOST_PER_ELEMENT = 1.5e-9  # of each node; judging an output counts as four nodes
_TINY = 1 << 14  # elements, for which the estimate would cost more than it could save
_PATIENCE = 2e-2
PATIENCE_OF_A_TEST = 1e-3  # which is run by the thousand

IN_PLACE = 1 << 26  # elements, from which a problem repays a program of its own shape

# For each kind of problem, the time that running it on the host has lost so far.
_regret: dict[Hashable, float] = {}


def forced_device() -> str:
    """Return what the user has asked for: "cpu", "gpu" or nothing."""
    choice = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    if choice not in ("", "cpu", "gpu"):
        raise InputError(
            f"{DEVICE_VARIABLE}={choice!r} names no device. Set it to cpu or gpu, or unset it."
        )
    if choice == "gpu" and not has_gpu():
        raise InputError(
            f"{DEVICE_VARIABLE}=gpu, but JAX finds no GPU. "
            "Install numtoolkit's `cuda` extra, or unset the variable."
        )
    return choice


def belongs_on_gpu(problem: Problem, patience: float = _PATIENCE) -> bool:
    """Return whether a pass over the whole output should run on the GPU.

    Tensors that are there are downloaded only if the host takes less than `patience` seconds.
    """
    choice = forced_device()
    return (
        (choice == "gpu" if choice else _jax_has_plugin() and _is_due(problem, patience))
        and problem.carrier == np.float64
        and all(n.size and suits_xla(n.format) for n in problem.nodes + problem.leaves if n.format)
        and 0 not in problem.shape
        and len({device_number(t) for t in problem.tensors if is_resident(t)}) <= 1
        and has_gpu()
    )


def is_diagnosed_on_gpu(problem: Problem) -> bool:
    """Return whether the tensors should stay on their GPU, where each pass must be compiled."""
    return problem.is_resident and _is_large(problem) and belongs_on_gpu(problem)


def _is_large(problem: Problem) -> bool:
    if problem.is_bounded:
        return max(node.size for node in (problem.root, *problem.leaves)) >= IN_PLACE
    return _work(problem) >= 2 * IN_PLACE


def _work(problem: Problem) -> int:
    made = (node for node in problem.nodes if node.kind != "permute")
    products = (node.size * node.length for node in problem.nodes if node.kind == "contract")
    return sum(node.size for node in made) + sum(products) // PRODUCTS_AN_ELEMENT


def _is_due(problem: Problem, patience: float) -> bool:
    is_tiny = max(node.size for node in problem.nodes) < _TINY
    if is_tiny or not (problem.is_bounded or problem.is_resident):
        return False
    on_host = _HOST_PER_ELEMENT * (_work(problem) + 4 * problem.root.size)
    types = [tensor.dtype for tensor in problem.tensors]
    sizes = (leaf.size * dtype.itemsize for leaf, dtype in zip(problem.leaves, types, strict=True))
    transfer = _UPLOAD_PER_BYTE * sum(sizes)
    saving = on_host - _LAUNCH + (transfer if problem.is_resident else -transfer)
    is_soon = saving > patience if problem.is_bounded else _is_large(problem)
    if saving <= 0 or (problem.is_resident and is_soon):
        return saving > 0
    # As with renting skis, the compiler is paid for once going without it has cost as much.
    lengths = [length for leaf in problem.leaves for length in leaf.shape]
    family = tuple(n.bit_length() // 2 if problem.is_bounded else n for n in lengths)
    kind = family, problem.store, *types, *(node.op for node in problem.nodes)
    _regret[kind] = _regret.get(kind, 0.0) + saving
    return _regret[kind] > _COMPILE + (0 if "jax" in sys.modules else _START_JAX)


@cache
def _jax_has_plugin() -> bool:
    """Return whether JAX can reach a GPU. Looking for its plugin is quicker than importing it."""
    return importlib.util.find_spec("jax_plugins") is not None
