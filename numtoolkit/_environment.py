"""The versions and devices behind a result."""

import importlib.metadata
import platform
import sys
from collections.abc import Iterable


def describe_environment(tensors: Iterable[object] = ()) -> dict[str, str]:
    """Library versions, and the GPU that holds `tensors` or is already in use. Starts none."""
    found = {"python": platform.python_version(), "platform": platform.platform(terse=True)}
    for name in ("numtoolkit", "numpy", "ml_dtypes", "jax"):
        found[name] = installed_version(name)
    for name in ("torch", "triton", "onnxruntime"):
        if name in sys.modules:
            found[name] = str(getattr(sys.modules[name], "__version__", "unknown"))
    return found | {"device": _device(tensors)}


def installed_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _device(tensors: Iterable[object]) -> str:
    for tensor in tensors:
        if kind := getattr(getattr(tensor, "device", None), "device_kind", None):
            return str(kind)
    torch, bridge = sys.modules.get("torch"), sys.modules.get("jax._src.xla_bridge")
    if torch is not None and torch.cuda.is_initialized():
        return str(torch.cuda.get_device_name())
    if bridge is not None and bridge.backends_are_initialized():
        device = sys.modules["jax"].devices()[0]
        if device.platform != "cpu":
            return str(device.device_kind)
    return f"CPU ({platform.machine()})"
