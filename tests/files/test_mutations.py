"""However a valid file is damaged, the outcome is arrays or an InputError."""

import base64
import io
import json
import random
import warnings

import numpy as np
import pytest
import safetensors.numpy
from support.torch_files import archive, tensor_pickle

import numtoolkit as nt

ROUNDS = 400
X = np.arange(6, dtype="f4").reshape(2, 3) / 7
SPLINTERS = [
    *(bytes([byte]) for byte in b"\x00\x01\xff\x80 \n\t,;.:-+e0129[]{}()\"'#\\=/*x"),
    *(
        b"9" * 25,
        b"e999",
        b"e-999",
        b"nan",
        b"inf",
        b"0x",
        b"...",
        b"null",
        b"-1",
        "\u0663".encode(),
    ),
]


def saved(save, *arrays):
    file = io.BytesIO()
    save(file, *arrays)
    return file.getvalue()


def polygraphy():
    array = {"array": base64.b64encode(saved(np.save, X)).decode(), "polygraphy_class": "ndarray"}
    result = {"outputs": {"y": {"values": array}}, "polygraphy_class": "IterationResult"}
    return json.dumps({"lst": [["trt", [result]]], "polygraphy_class": "RunResults"}).encode()


SAMPLES = {
    "x.npy": saved(np.save, X),
    "x.npz": saved(np.savez, X, X),
    "compressed.npz": saved(np.savez_compressed, X),
    "x.safetensors": safetensors.numpy.save({"x": X, "y": X.astype("i1")}, {"note": "a"}),
    "x.pt": saved(archive, tensor_pickle()),
    "pickle.pt": b"}(U\x01x" + tensor_pickle() + b"q\x01U\x01y]h\x01au",  # zipped after mutation
    "x.json": polygraphy(),
    "x.pb": b"\x08\x02\x08\x03\x10\x01B\x01xJ\x18" + X.tobytes(),
    "x.dat": X.tobytes(),
    "numpy.txt": f"x = {X!r}\n{X}".encode(),
    "torch.txt": b"tensor([[1.0000e-05, 2.5000e+00]], device='cuda:0', dtype=torch.float16)",
    "python.txt": b"np.array([1.5, float('nan'), 3, 4], 'f4').reshape(2, -1).astype(np.int8)",
    "xla.txt": b"(bf16[1,2]{1,0} { /*i0=0*/ {1.5, -inf} }, s8[] 3)",
    "c.txt": b"const float x[1][2] = {{0x1.8p+0f, 2.f}}; uint8_t y[] = {0x3c, 0x01};",
    "x.csv": b'Run 3\n;"a";b\r\n0;1,5;"-2,25"\r\n1;1.234,5;4e-3\r\n',
    "columns.txt": b"# dump\nx 0.25 1e-3\n  0.75 4\n\ny:\n1,5\n2\n",
}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        length = rng.choice([0, 1, 1, 1, 1, 2, 4, 8, len(data)])
        same_length = rng.randbytes(len(data[start : start + length]))
        elsewhere = data[rng.randrange(len(data) + 1) :][:12]
        data[start : start + length] = rng.choice(
            [b"", same_length, elsewhere, *rng.choices(SPLINTERS, k=3)]
        )
    return bytes(data)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_gives_arrays_or_an_input_error(name, tmp_path):
    rng, path, refusals = random.Random(name), tmp_path / name, []
    for _ in range(ROUNDS):
        data = mutated(SAMPLES[name], rng)
        path.write_bytes(saved(archive, data) if name == "pickle.pt" else data)
        dtype = rng.choice([None, None, "float32", "float64", "bfloat16", "int8", "float4"])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*printed digits")
                loaded = nt.load_all(path, dtype=dtype)
        except nt.InputError as error:
            refusals.append(str(error))
        else:
            assert all(isinstance(array, np.ndarray) for array in loaded.values())
    assert 0 < len(refusals) < ROUNDS or name == "x.pb"  # all are refused without the onnx extra
    assert all(name in refusal for refusal in refusals)
