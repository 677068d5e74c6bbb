"""What the code around an array's numbers says of it, in Python, C and XLA's text."""

import re
from dataclasses import replace

from numtoolkit._errors import InputError
from numtoolkit._files.text.numbers import Declared
from numtoolkit._floats.formats import FLOAT32, FORMATS, INT64, format_of

# A type and lengths, then perhaps a layout such as {1,0} and the opening of an HLO constant.
XLA_SHAPE = (
    r"\b(?i:pred|[su]\d{1,2}|b?f\d{1,2}(?:e\dm\d\w*)?)\[[\d, ]*\]"
    r"(?:\{[\d,]*(?::[^{}]*)?\}(?=\s*(?:\{|constant\()))?(?:\s*constant\()?"
)
# Other ways to state a type and lengths: before an array or a flat list of values, or on a line of
# their own above or below a table. The values must then fill that shape.
BEFORE_ARRAY = (
    re.compile(r"\b(?P<lengths>(?:\d++x)++)(?P<dtype>[a-z]{1,2}\d\w*+)= *+"),  # IREE
    re.compile(  # ggml, which lists the innermost length first
        r"(?<!\S)(?P<name>\S++) = \((?P<dtype>\w++)\) .{1,400} = \{(?P<backwards>[\d, ]++)\}\s*+"
    ),
)
ABOVE_TABLE = re.compile(  # Julia and MATLAB
    r"(?<![\w.])(?P<lengths>\d++(?:[×x]\d++)++|\d++(?=-element))(?:-element)? "
    r"(?:[^{\n]{0,40}\{|(?=\w+ .*(?:matrix|vector|array)\s*$))(?P<dtype>\w+)"
)
BELOW_TABLE = re.compile(  # PyTorch in C++
    r"\[ (?:CPU|CUDA|XPU|MPS)(?P<dtype>\w+)Type\{(?P<lengths>[\d,]*)\} \]"
)
ABOUT_SHAPE = re.compile(r"(?i)(?<![a-z])(?:shape|size|dims?|strides?|axes|axis)\W*$")
ARITHMETIC = "The array is part of a calculation, and code is never run. Print its result."

_ARRAY_FUNCTIONS = ("array", "asarray", "devicearray", "matrix", "tensor", "as_tensor", "constant")
_HARMLESS_CALLS = ("print", "repr", "from_numpy", "Parameter", "device_put", *_ARRAY_FUNCTIONS)
_HARMLESS_METHODS = "cuda|cpu|contiguous|clone|copy|detach|numpy|requires_grad_"
_C_VECTORS = {"float4": "float32", "int4": "int32", "uint4": "uint32"}  # of four elements each
_32_BITS = FLOAT32, FORMATS["int32"]
_KEYWORD = re.compile(r"(\w+)\s*=\s*(\w*\([^()]*\)|<[^<>]*>|[^,()]*)|([^,()\s][^,()]*)")
_METHOD = re.compile(r"\.([A-Za-z_]\w*)")


def of_xla(head: str) -> Declared:
    name, _, rest = head.partition("[")
    return Declared("exact", (_dtype(name) or name,), shape=_lengths(rest.partition("]")[0]))


def of_statement(statement: re.Match[str]) -> Declared:
    """From a match of BEFORE_ARRAY, ABOVE_TABLE or BELOW_TABLE."""
    said = statement.groupdict()
    shape = _lengths(said["lengths"]) if "lengths" in said else _lengths(said["backwards"])[::-1]
    dtype = _dtype(said["dtype"])
    return Declared(dtypes=(dtype,) if dtype else (), shape=shape)


def of_c(before: str) -> Declared:
    """From the text before an initialiser's brace, such as `static const float x[2][3] = `."""
    statement = re.split(r"[;{}\n]", before.rstrip())[-1]
    lengths = re.findall(r"\[([^\[\]]*)\]", statement)
    words = re.findall(r"[A-Za-z_][\w:]*", statement.partition("[")[0])
    if not statement.rstrip("= ").endswith(">"):
        words = words[:-1]  # the variable's name
    dtypes = [dtype for dtype in (_C_VECTORS.get(word) or _dtype(word) for word in words) if dtype]
    if "unsigned" in words:
        dtypes = ["u" + (dtypes or ["int32"])[0]]
    if not dtypes:
        return Declared()
    if counted := re.search(r"array<[^<>,]*,\s*(\d+)\s*>", statement):
        lengths = [counted[1]]
    is_known = lengths and all(length.strip().isdecimal() for length in lengths)
    return Declared("exact", (dtypes[0],), shape=_lengths(",".join(lengths)) if is_known else None)


def of_prefix(before: str) -> Declared:
    """From the word that touches an array's bracket, as in Julia's `Float32[1.5, 2.0]`."""
    dtype = _dtype(re.split(r"\W", before[-40:])[-1])
    return Declared(dtypes=(dtype,) if dtype else ())


def builds_array(function: str) -> bool:
    return function.rpartition(".")[2].lower() in _ARRAY_FUNCTIONS or bool(_own_dtype(function))


def element_dtype(wrapper: str) -> str:
    """The dtype of an element written as `np.float32(1.5)` or `__float2half(1.5f)`, or ""."""
    return "" if wrapper in ("float", "int") else _dtype(wrapper.rpartition("float2")[2])


def is_computed(before: str, after: str) -> bool:
    """Whether an operator stands next to a value, given the text on either side."""
    return bool(
        re.search(r"(?:[\w)] ?[*/@+] ?|[\d)] - |(?<![-\w])-)$", before[-4:])
        or re.match(r" *(?:\*\*?|[-+/@]) *(?:[\d.(\[]|[a-z]+\.\w)", after)
    )


def of_call(
    function: str, before: str, text: str, data_end: int, call_end: int, ends: dict[int, int]
) -> tuple[Declared, int]:
    """From a call such as `np.array(DATA, dtype=...).reshape(...)`, and where that code ends.

    `ends` gives the end of the bracketed group that opens at each position.
    """
    if not builds_array(function) and function not in _HARMLESS_CALLS:
        return _unsupported(f"{function}()"), call_end
    if text[call_end - 1] != ")" or data_end == call_end:
        return Declared(objection="The text is cut short before its ')'. Copy all of it."), call_end
    declared = _with_arguments(_of_function(function), text[data_end : call_end - 1])
    position = call_end
    outer = re.search(r"(\w+)\($", before[-40:])
    while True:
        if method := _METHOD.match(text, position):
            position = ends.get(method.end(), method.end())
            declared = _with_method(declared, method[1], text[method.end() : position][1:-1])
        elif outer and outer[1] in _HARMLESS_CALLS and text.startswith(")", position):
            outer, position = None, position + 1
        else:
            break
    if outer:
        return _unsupported(f"{outer[1]}()"), position
    if is_computed(before, text[position : position + 20]) or text.startswith("[", position):
        return Declared(objection=ARITHMETIC), position
    return declared, position


def _of_function(function: str) -> Declared:
    """A bare `array(` or `tensor(` is a library's printout; with its module, it is source code."""
    module, _, name = function.rpartition(".")
    if dtype := _own_dtype(function):
        return Declared("python", (dtype,))
    if name.lower() == "tensor" and not module:
        return Declared("torch", defaults=(FLOAT32, INT64))
    if not module or function == "tf.Tensor":
        is_jax = name in ("Array", "DeviceArray")
        return Declared("numpy", defaults=_32_BITS) if is_jax else Declared("numpy")
    if module == "torch":
        return Declared("python", defaults=(FLOAT32, FLOAT32 if name == "Tensor" else INT64))
    if module in ("jnp", "jax.numpy", "tf", "mx"):
        return Declared("python", defaults=_32_BITS)
    return Declared("python")


def _with_arguments(declared: Declared, arguments: str) -> Declared:
    if arguments.strip()[:1] not in ("", ","):
        return Declared(objection=ARITHMETIC)
    for keyword, value, positional in _KEYWORD.findall(arguments[:1000].lower()):
        if keyword == "dtype" or positional.strip():
            name = re.sub(r"^[\w.]*dtype\(|[\s'\")]", "", value or positional)
            declared = replace(declared, dtypes=(_python_dtype(name, declared),))
        elif keyword in ("shape", "size"):
            declared = replace(declared, shape=_lengths(value))
        elif keyword in ("ndmin", "quantization_scheme", "layout"):
            return _unsupported(f"{keyword}=")
    return declared


def _with_method(declared: Declared, method: str, arguments: str) -> Declared:
    if declared.objection or re.fullmatch(_HARMLESS_METHODS, method):
        return declared
    if method in ("reshape", "view") and re.fullmatch(r"[-\d\s,()\[\]]+", arguments):
        return replace(declared, shape=_lengths(arguments))
    if method in ("ravel", "flatten") and not arguments:
        return replace(declared, shape=(-1,))
    if method in ("astype", "to", "type"):
        names = [(value or bare).strip("'\" ") for _, value, bare in _KEYWORD.findall(arguments)]
        types = (name for name in names if not re.match(r"cuda|cpu|device|True|False", name))
        casts = [_python_dtype(name, declared) for name in types]
    elif _dtype(method) and not arguments:
        casts = [_dtype(method)]  # PyTorch's .half()
    else:
        return _unsupported(f".{method}")
    first = declared.dtypes or ((declared.defaults[0].name,) if casts else ())
    return replace(declared, dtypes=(*first, *casts))


def _python_dtype(name: str, declared: Declared) -> str:
    if name in ("float", "int", "np.float", "np.int"):
        is_torch = declared.defaults == (FLOAT32, INT64)
        return "float64" if is_torch and name == "float" else declared.defaults["int" in name].name
    if code := re.fullmatch(r"[<>=|]?([fiu])([1248])", name):  # NumPy's codes count bytes
        return f"{code[1]}{8 * int(code[2])}"
    return _dtype(name) or name


def _own_dtype(function: str) -> str:
    """The dtype that a constructor such as `np.float32` or `torch.HalfTensor` is named after."""
    return _dtype(function.removesuffix("Tensor")) if "." in function else ""


def _dtype(name: str) -> str:
    if name.lower().rpartition(".")[2] in ("bool", "bool_", "pred"):
        return "bool"
    try:
        return format_of({"i4": "int4", "u4": "uint4"}.get(name, name)).name  # IREE and XLA
    except InputError:
        return ""


def _lengths(text: str) -> tuple[int, ...]:
    return tuple(int(length) for length in re.findall(r"-?\d{1,20}", text))


def _unsupported(code: str) -> Declared:
    return Declared(
        objection=f"The array goes through {code:.40}, and code is never run. Print its result."
    )
