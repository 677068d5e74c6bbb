import argparse
import base64
import collections
import io
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from support.torch_files import archive, tensor_pickle

import numtoolkit as nt


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("order", ["little", "big"])
def test_a_view_saved_on_a_gpu_opens_without_pytorch(order, tmp_path):
    assert nt.load(archive(tmp_path / "x.pt", tensor_pickle(), order)).tolist() == [[1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("pickled", "mention"),
    [
        (tensor_pickle(offset=2), "2 to 6"),
        (tensor_pickle(offset=-1), "impossible"),
        (tensor_pickle(strides=(1, -1)), "impossible"),
        (tensor_pickle(count=2**30), "24 are there"),
        (tensor_pickle(shape=(2**20, 2**20), strides=(0, 0)), "limit"),
        (tensor_pickle() + pickle.TUPLE1 * 1000, "64 deep"),
        (b"]q\x00h\x00a", "64 deep"),
        (b"N" + b"q\x00h\x00\x86" * 50, "over and over"),
        (b"}N" + pickle.TUPLE1 * 50_000 + b"Ns", "no tensor"),
        (b"Nr\xff\xff\xff\xff", "no tensor"),
        (b"(N" + pickle.TUPLE1 * 50_000 + b"N" + pickle.DICT, "unusual"),
        (pickle.BYTEARRAY8 + (2**50).to_bytes(8, "little"), "cut short"),
        (b"ctorch\nload\n)R", r"torch\.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsound_pickles_are_refused(pickled, mention, tmp_path):
    with pytest.raises(nt.InputError, match=mention):
        nt.load(archive(tmp_path / "x.pt", pickled))


LONG_TEXT = pickle.BINUNICODE + (10**6).to_bytes(4, "little") + b"a" * 10**6 + b"q\0"
REPEATS = {
    "a global's name": LONG_TEXT + b"(" + b"h\0h\0\x93" * 200 + b"t",
    "a key": LONG_TEXT + b"(" + b"}h\0h\0\x86Ns" * 200 + b"t",
    "a path": LONG_TEXT
    + b"}h\0" * 60
    + b"("
    + tensor_pickle()
    + b"q\1"
    + b"h\1" * 2000
    + b"t"
    + b"s" * 60,
}


@pytest.mark.parametrize("what", REPEATS)
def test_what_a_pickle_repeats_is_not_copied_each_time(what, tmp_path):
    path = archive(tmp_path / "x.pt", REPEATS[what])
    tracemalloc.start()
    with pytest.raises(nt.InputError):
        nt.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


def test_views_that_repeat_a_buffer_are_limited_together(tmp_path):
    view = tensor_pickle(shape=(4096, 4096), strides=(0, 0))  # 64 MiB
    path = archive(tmp_path / "x.pt", b"(" + view * 5 + b"t")
    assert nt.load(path, "4", mmap=True).shape == (4096, 4096)
    with pytest.raises(nt.InputError, match="limit is 256 MiB"):
        nt.load_all(path, mmap=True)


def test_a_file_never_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bare.pkl").write_bytes(pickle.dumps(Payload()))
    archive(tmp_path / "zipped.pt", pickle.dumps(Payload(), 2)[2:-1])
    for name in ("bare.pkl", "zipped.pt"):
        with pytest.raises(nt.InputError, match="could run code"):
            nt.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "dtype",
    [
        *("float64", "float32", "float16", "bfloat16", "bool", "int8", "uint8", "uint16", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    ],
)
def test_every_dtype_and_view(dtype, torch, tmp_path):
    base = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype))
    views = [base, base.T, base[1:, ::2], base[2, 3], base[:0], base[1].expand(3, 6)]
    torch.save(views, tmp_path / "x.pth")
    for index, view in enumerate(views):
        got = nt.load(tmp_path / "x.pth", str(index))
        assert (got.dtype.name, got.shape) == (dtype, view.shape)
        assert got.astype(float).tolist() == view.double().tolist()


@pytest.mark.parametrize("protocol", [1, 2, 3, 5])
def test_containers_parameters_and_settings(protocol, torch, tmp_path):
    x = torch.tensor([[1.0, 2.0]])
    marked = x.clone()
    marked.remark = "kept"
    saved = {
        "inputs": {"y": torch.nn.Parameter(x), 3: (marked, [torch._neg_view(x)])},
        "layer": torch.nn.Linear(1, 1, bias=False).state_dict(),
        "best": x.max(1),
        "more": collections.defaultdict(list, a=[x]),
        "settings": [1e-5, 2**70, None, "sum", x.shape, x.dtype, x.device, {1}],
        "harmless": [
            np.float32(1.5),
            np.int64(3),
            b"\xff",
            b"",
            torch.complex64,
            1j,
            slice(2),
            print,
        ],
    }
    torch.save(saved, tmp_path / "x.pt", pickle_protocol=protocol)
    loaded = nt.load_all(tmp_path / "x.pt")
    assert list(loaded) == [
        *("inputs.y", "inputs.3.0", "inputs.3.1.0", "layer.weight", "best.0", "best.1", "more.a.0")
    ]
    assert loaded["inputs.y"].tolist() == loaded["inputs.3.0"].tolist() == [[1, 2]]
    assert loaded["inputs.3.1.0"].tolist() == [[-1, -2]]


def test_float4_pairs(torch, tmp_path):
    from safetensors.torch import save_file

    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save(pairs, tmp_path / "x.pt")
    save_file({"x": pairs}, tmp_path / "x.safetensors")
    for name in ("x.pt", "x.safetensors"):
        assert nt.load(tmp_path / name).astype(float).tolist() == [[0.5, 1, 6, -6]]


def test_a_tensor_inside_polygraphy_json(torch, tmp_path):
    file = io.BytesIO()
    torch.save(torch.tensor([1.5], dtype=torch.bfloat16), file)
    entry = {"tensor": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "Tensor"}
    (tmp_path / "inputs.json").write_text(json.dumps([{"x": entry}]))
    got = nt.load(tmp_path / "inputs.json")
    assert (got.dtype.name, got.tolist()) == ("bfloat16", [1.5])


def test_what_is_not_plain_tensors_is_named(torch, tmp_path):
    x = torch.ones(2)
    for saved, options, mention in [
        ({"x": x, "args": argparse.Namespace()}, {}, "Namespace"),
        (torch.nn.Linear(1, 1), {}, "Linear"),
        (x.to_sparse(), {}, "sparse"),
        ({"a.b": x, "a": {"b": -x}}, {}, "Two tensors"),
        ({1: x, "1": -x}, {}, "Two tensors"),
        (x, {"_use_new_zipfile_serialization": False}, "before 1.6"),
    ]:
        torch.save(saved, tmp_path / "x.pt", **options)
        with pytest.raises(nt.InputError, match=mention):
            nt.load(tmp_path / "x.pt")


@pytest.mark.parametrize("protocol", [2, 5])
def test_an_object_that_is_not_read_hides_none_of_its_neighbours(protocol, torch, tmp_path):
    x, path = torch.tensor([1.5, 2.0]), tmp_path / "x.pt"
    others = {
        "args": argparse.Namespace(bias=x),
        "mask": np.ones(2),
        "spectrum": x.to(torch.complex64),
        "layer": torch.nn.Linear(1, 1),
        "sparse": x.to_sparse(),
        "queue": collections.deque([x]),
    }
    torch.save({"x": x, **others}, path, pickle_protocol=protocol)
    assert nt.load(path, "x").tolist() == [1.5, 2]
    with pytest.warns(UserWarning, match=".*".join(others)):
        assert list(nt.load_all(path)) == ["x"]
    with pytest.raises(nt.InputError, match=r"Namespace.*name=: 'x'"):
        nt.load(path)
    for name in others:
        with pytest.raises(nt.InputError, match="not a dense tensor"):
            nt.load(path, name)
