"""`nt.locate` on a Llama of a billion parameters with one faulty Triton norm, on a GPU.

The peer is what is done by hand: hook every layer, and compare a run with the reference's.
"""

import copy
import time
from typing import Any

import torch
import transformers

import numtoolkit as nt

FAULTY = "model.layers.9.post_attention_layernorm"
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000}
TOKENS = 1024


def first_layer_off(model: Any, reference: Any, inputs: dict[str, Any]) -> str:
    seen: list[dict[str, torch.Tensor]] = [{}, {}]
    for one, found in zip((model, reference), seen, strict=True):
        hooks = [
            module.register_forward_hook(lambda _, __, out, n=name, f=found: f.update({n: out}))
            for name, module in one.named_modules()
        ]
        with torch.no_grad():
            one(**inputs)
        for hook in hooks:
            hook.remove()
    pairs = ((n, x, seen[1][n]) for n, x in seen[0].items() if torch.is_tensor(x))
    return next((n for n, a, b in pairs if not torch.allclose(a.float(), b, 1e-2, 1e-2)), "none")


def run(device: str, sizes: dict[str, int], tokens: int, norm: Any) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
        inputs = {"input_ids": torch.randint(sizes["vocab_size"], (1, tokens))}
    model = copy.deepcopy(reference)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.forward = norm(module, 128 if name == FAULTY else 0)
    print(f"{model.num_parameters():,} parameters, {tokens:,} tokens; at fault: {FAULTY}")
    print(f"allclose at 1e-2 first fails at {first_layer_off(model, reference, inputs)}")
    start = time.perf_counter()
    located = nt.locate(model, inputs, reference=reference)
    print(f"nt.locate, {time.perf_counter() - start:.1f} s: {located}")


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    from benchmarks.triton_norm import forward_of

    run("cuda", SIZES, TOKENS, forward_of)
