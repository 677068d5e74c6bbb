"""PyTorch's files, written without PyTorch."""

import pickle
import zipfile

import numpy as np


def _text(string):
    return pickle.BINUNICODE + len(string).to_bytes(4, "little") + string.encode()


def _numbers(*values):
    return b"".join(b"J" + value.to_bytes(4, "little", signed=True) for value in values)


def tensor_pickle(offset=1, shape=(2, 2), strides=(1, 3), count=6):
    """What `torch.save` writes for a view of six floats on a GPU."""
    storage = _text("storage") + b"ctorch\nFloatStorage\n" + _text("0") + _text("cuda:0")
    view = _numbers(offset) + b"(" + _numbers(*shape) + b"t(" + _numbers(*strides) + b"t"
    rebuild, hooks = b"ctorch._utils\n_rebuild_tensor_v2\n", b"ccollections\nOrderedDict\n)R"
    return rebuild + b"((" + storage + _numbers(count) + b"tQ" + view + b"\x89" + hooks + b"tR"


def archive(path, pickled, order="little"):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("run/data.pkl", b"\x80\x02" + pickled + b".")
        file.writestr("run/byteorder", order)
        file.writestr(
            "run/data/0", np.arange(6, dtype="<f4" if order == "little" else ">f4").tobytes()
        )
    return path
