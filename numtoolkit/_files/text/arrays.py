"""Arrays in brackets, and what the code around them says in Python, C and XLA's text."""

import re
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import MAX_NESTING, MAX_RANK
from numtoolkit._files.text import numbers
from numtoolkit._files.text.cleaning import IREE_TYPE, XLA_TYPE
from numtoolkit._files.text.numbers import NUMBER, Declared, is_number, is_whole, type_named
from numtoolkit._floats.formats import FLOAT32, FLOAT64, FORMATS, INT64, Format, format_of

# Lines such as `out[3] = 1.5`, which are a table's: only whole numbers in their brackets.
_INDEXED_ROW = r"(?:[^][{}()\n]*+(?<![=:] )(?:[\[(][\d ,]*+[])]))++[^][{}()\n]++(?<=[\w.;])(?:\n|$)"
INDEXED_ROWS = re.compile(rf"^(?=.*[\d.] *;?$)(?:{_INDEXED_ROW}){{2,1000}}", re.MULTILINE)

_CONTEXT = 400  # characters looked at on either side of an array
_OPENERS, _CLOSERS = "[{(", "]})"
_LABEL = re.compile(r"""\b([A-Za-z_][\w.-]*+)["'`*]*+(?:\[\w*\]|\s*+\([^()]*\))*+\s*+[:=]?\s*+$""")
_CALLS = re.compile(r"(?<![\w.])(?:[\w.]++\(\s*+(?:(?i:data|object)\s*=\s*)?)+$")
_XLA_BEFORE = re.compile(rf"(?<!-> ){XLA_TYPE}\s*(?i:constant\()?$")
_IREE_BEFORE = re.compile(rf"{IREE_TYPE}\s*$")
_SCALAR = re.compile(rf"(?:{NUMBER})(?![\w.])")
_ARGUMENTS = r"(?:[^()]|\([^()]*+\))*+"
_METHOD = rf"\.([A-Za-z_]\w*)(?:\(({_ARGUMENTS})\))?"
_ARGUMENT = re.compile(r"(?:(\w+)\s*=\s*)?([\w.]*\([^()]*\)|<[^<>]*>|[^,()\s][^,()]*)")
_OPERATOR_BEFORE = re.compile(r"(?:[\w)] ?[*/@+] ?|[\d)] - |(?<![-\w])-)\Z")
_OPERATOR_AFTER = re.compile(r" *(?:\*\*?|[-+/@]) *(?:[\d.(\[]|[a-z]+\.\w)")
# A name that is changed, as by `x *= 2` or `x[0] = 2`.
_UPDATED = re.compile(r"\b([\w.]++)\s*(?:(?:[-+*/%@]|\*\*|//)=|\[[^\]\n]{0,80}\]\s*[-+*/]?=(?!=))")
# Elements written as small expressions: `np.float32(1.5)`, `__float2half(1.5f)`, `-np.inf`.
_WRAPPED = re.compile(
    r"(?<![\w.:])(?=[\w.:<>]*?(?i:float|half|double|bf16|fromhex|int\d*(?:_t)?>?\())"
    rf"""([A-Za-z_][\w.:<>]*+)\(\s*["']?({NUMBER})["']?\s*\)"""
)
_DECORATION = re.compile(
    r"(?i)\b(?:np|numpy|jnp|math|torch)\.(?=inf|nan)|\((?:float|double|_*half|_Float16)\)"
)

_CONSTRUCTORS = ("array", "asarray", "devicearray", "matrix", "tensor", "as_tensor", "constant")
_HARMLESS_CALLS = ("print", "repr", "from_numpy", "Parameter", "device_put")
_HARMLESS_METHODS = "cuda|cpu|contiguous|clone|copy|detach|numpy|requires_grad_"
_C_VECTORS = {"float4": "float32", "int4": "int32", "uint4": "uint32"}  # of four elements each


@dataclass(frozen=True)
class Bracketed:
    """Where an array is in a text, and what the words before it say."""

    text: str
    start: int
    end: int
    before: str  # what stands before the array, its stated type and the calls that hold it
    calls: list[str]  # from the innermost out
    declared: Declared
    is_remark: bool = False  # a few whole numbers among words, such as a shape or a log's prefix

    @property
    def name(self) -> str:
        label = _LABEL.search(self.before[-80:])
        return label[1] if label else ""

    def read(self, fmt: Format | None) -> np.ndarray:
        body, element_types = _unwrapped(_body(self.text, self.start, self.end))
        if ";" in body and re.fullmatch(r"\[[^][]*\]", body):  # it ends a row, as in MATLAB
            body = "[" + re.sub(r";(?!\s*\])", "][", body).replace(";", "") + "]"
        if "..." in body:
            raise self._refusal(numbers.ELIDED)
        if body[0] == "{" and (octal := re.search(r"[{,\s][-+]?(0\d+)[\s,}]", body)):
            raise self._refusal(f"C reads {octal[1]} as octal. Write it without the leading zero.")
        declared = self._after_calls()
        if declared == Declared() and len(element_types) == 1:
            declared = Declared("exact", tuple(element_types))
        elif declared == Declared() and body[0] == "[" and "," not in body:
            declared = Declared("numpy")
        tokens, shape = self._nesting(body)
        shape = shape if declared.shape is None else declared.shape
        if len(shape) > MAX_RANK:
            raise self._refusal(f"The rank is past the limit of {MAX_RANK}. Flatten the array.")
        array = numbers.to_array(tokens, declared, fmt)
        try:
            return array.reshape(shape)
        except ValueError:
            misfit = f"The shape is given as {shape}, but {len(tokens)} values follow"
            raise self._refusal(f"{misfit}. Copy all of them.") from None

    def _nesting(self, body: str) -> tuple[list[str], tuple[int, ...]]:
        """Return the values and their shape. All groups of one depth must have one length."""
        tokens: list[str] = []
        counts = [0]  # of the items so far in each open bracket
        lengths: dict[int, int] = {}
        depths = set()  # at which there are values
        for piece in re.finditer(r"[\[\]{}()]|[^\[\]{}()]+", body):
            if piece[0] in _OPENERS:
                counts[-1] += 1
                counts.append(0)
            elif piece[0] in _CLOSERS:
                length = counts.pop()
                if length != (usual := lengths.setdefault(len(counts), length)):
                    ragged = f"The rows are ragged: one has {usual} items and another {length}"
                    raise self._refusal(f"{ragged}. Check for a gap.", body[: piece.start()])
            elif row := self._row(piece):
                tokens += row
                counts[-1] += len(row)
                depths.add(len(counts) - 1)
        if len(counts) > 1:
            raise self._refusal("A bracket is never closed: the text is cut short. Copy all of it.")
        if depths - {len(lengths)}:
            raise self._refusal("The rows are ragged: a value stands beside a row. Add brackets.")
        return tokens, tuple(lengths[depth] for depth in sorted(lengths))

    def _row(self, piece: re.Match[str]) -> list[str]:
        text = piece[0]
        row = text.replace(",", " ").split()
        if word := next((token for token in row if not is_number(token)), None):
            raise self._refusal(
                f"{word[:40]!r} is not a number, and code is never run. Write out the value.",
                piece.string[: piece.start() + text.index(word)],
            )
        follows_row = piece.string[piece.start() - 1] in _CLOSERS
        inner = text.strip().removesuffix(",").removeprefix("," if follows_row else "")
        if "," in text and inner.count(",") != max(len(row) - 1, 0):
            raise self._refusal(
                f"The row {text.strip()[:60]!r} has a missing or an extra comma. Separate every "
                "value in the same way, and use a point for decimals.",
                piece.string[: piece.end()],
            )
        return row

    def _after_calls(self) -> Declared:
        """Follow the casts and reshapes of `np.array(DATA, dtype=...).reshape(...)`."""
        declared, after = self.declared, self.text[self.end : self.end + 5 * _CONTEXT]
        for position, function in enumerate(self.calls):
            if not (_is_constructor(function) or function.split(".")[-1] in _HARMLESS_CALLS):
                raise self._never_run(f"goes through {function:.40}()")
            if not (call := re.match(rf"({_ARGUMENTS})\)((?:{_METHOD})*)", after)):
                raise self._refusal("The text is cut short before its ')'. Copy all of it.")
            if call[1].strip()[:1] not in ("", ","):
                raise self._never_run("is part of a calculation")
            declared = self._with_arguments(declared, call[1], function, is_cast=position > 0)
            for method, arguments in re.findall(_METHOD, call[2]):
                declared = self._with_method(declared, method, arguments)
            after = after[call.end() :]
        is_code = bool(self.calls) or self.before.rstrip().endswith(("=", ":"))
        is_operand = bool(self.calls) and _OPERATOR_BEFORE.search(self.before[-4:])
        if is_operand or _OPERATOR_AFTER.match(after) or (is_code and after.startswith("[")):
            raise self._never_run("is part of a calculation")
        if self.name in _UPDATED.findall(after[:160]):
            raise self._never_run("is then changed")
        return declared

    def _with_arguments(
        self, declared: Declared, arguments: str, function: str, *, is_cast: bool
    ) -> Declared:
        fmt = _own_type(function)
        for keyword, value in _ARGUMENT.findall(arguments.lower()):
            name = re.sub(r"^[\w.]*dtype\(|[\s'\")]", "", value)
            if keyword in ("shape", "size"):
                declared = replace(declared, shape=numbers.lengths(value))
            elif keyword in ("ndmin", "quantization_scheme", "layout"):
                raise self._never_run(f"goes through {keyword}=")
            elif keyword in ("dtype", "") and not re.match("cuda|cpu|.*device|true|false", name):
                fmt = _python_type(name, declared)
        if fmt is None:
            return declared
        earlier = (declared.formats or declared.defaults[:1]) if is_cast else ()
        return replace(declared, formats=(*earlier, fmt))

    def _with_method(self, declared: Declared, method: str, arguments: str) -> Declared:
        if re.fullmatch(_HARMLESS_METHODS, method):
            return declared
        if method in ("reshape", "view") and re.fullmatch(r"[-\d\s,()\[\]]+", arguments):
            return replace(declared, shape=numbers.lengths(arguments))
        if method in ("ravel", "flatten") and not arguments:
            return replace(declared, shape=(-1,))
        if method in ("astype", "to", "type") or (type_named(method) and not arguments):
            return self._with_arguments(declared, arguments, f".{method}", is_cast=True)
        raise self._never_run(f"goes through .{method:.40}")

    def _never_run(self, predicate: str) -> InputError:
        return self._refusal(f"The array {predicate}, and code is never run. Print its result.")

    def _refusal(self, message: str, passed: str = "") -> InputError:
        """`passed` is the part of the array before the mistake."""
        line = 1 + self.text.count("\n", 0, self.start) + passed.count("\n")
        return InputError(f"line {line}: {message}")


def find_arrays(text: str) -> list[Bracketed]:
    if not any(bracket in text for bracket in "[]{}("):
        return []
    no_brackets = str.maketrans("[]()", "    ")
    text = INDEXED_ROWS.sub(lambda rows: rows[0].translate(no_brackets), text)
    arrays: list[Bracketed] = []
    for start, end in _groups(text).items():
        if not (arrays and start < arrays[-1].end) and (array := _array_at(text, start, end)):
            arrays.append(array)
    return arrays


def _groups(text: str) -> dict[int, int]:
    """Return where each opening bracket's group ends: with the text, if it is never closed."""
    ends, unclosed = {}, []
    for bracket in re.finditer(r"[\[\]{}()]", text):
        at = bracket.start()
        if bracket[0] in _OPENERS:
            ends[at] = len(text)
            unclosed.append(at)
        elif unclosed:
            ends[unclosed.pop()] = at + 1
        elif bracket[0] != ")" and not re.search(r"\w:\d+$", text[max(at - 20, 0) : at]):  # glog's
            line = text.count("\n", 0, at) + 1
            raise InputError(
                f"line {line}: A {bracket[0]!r} closes nothing, so the start of the text is cut "
                "off. Copy all of it."
            )
        if len(unclosed) > MAX_NESTING:
            raise InputError(f"Brackets nest past the limit of {MAX_NESTING}. Flatten them.")
    return ends


def _array_at(text: str, start: int, end: int) -> Bracketed | None:
    """Return the array that a group in brackets is, or that it holds as in `tensor(1.5)`."""
    bracket, before = text[start], text[max(start - _CONTEXT, 0) : start]
    word = re.split(r"[^\w.]", before[-40:])[-1]
    if bracket == "(" and (scalar := _SCALAR.match(text, start + 1)) and _is_constructor(word):
        before, (start, end) = before + "(", scalar.span()
    near = before[-160:] if bracket == "{" or before.rstrip().endswith(("(", "=")) else ""
    xla = None if bracket == "[" else _XLA_BEFORE.search(near)
    statement = xla or _IREE_BEFORE.search(near)
    if statement and text[start] != "(":
        declared = numbers.stated(statement)
        if xla:  # whose digits are exact only in its own type
            formats = declared.formats or (format_of(xla["dtype"]),)
            declared = replace(declared, writer="exact", formats=formats)
        return Bracketed(text, start, end, near[: statement.start()], [], declared)
    lead = _CALLS.search(near)
    calls = re.findall(r"([\w.]+)\(", lead[0])[::-1] if lead else []
    declared = _of_function(calls[0]) if calls else Declared()
    array = Bracketed(text, start, end, near[: lead.start()] if lead else before, calls, declared)
    if calls and _is_constructor(calls[0]):
        return array

    body, line_before = _body(text, start, end), before.rpartition("\n")[2]
    is_alone = not re.search(r"\w", line_before + text[end : end + _CONTEXT].partition("\n")[0])
    is_apart = is_alone or line_before.rstrip().endswith(("=", ":"))
    is_attached = bool(re.match(r"[\w\]]", before[-1:]))
    is_subscript = bracket == "[" and is_attached and not re.search(r"\d\.\d", body)
    if is_subscript or (bracket == "(" and not is_apart) or not _is_numeric(body):
        return None
    if bracket == "{" and not calls:
        declared = _of_c(before)
    elif fmt := type_named(word):  # Julia's Float32[1.5, 2.0]
        declared = Declared(formats=(fmt,))
    are_few_integers = len(body) < 60 and all(map(is_whole, body[1:-1].replace(",", " ").split()))
    is_aside = not (is_apart or declared.formats) and (bracket == "[" or is_attached)
    is_shape = bracket == "(" or bool(numbers.ABOUT_SHAPE.search(line_before[-20:]))
    is_interval = body[0] + body[-1] in ("[)", "(]")
    is_remark = is_interval or (are_few_integers and (is_aside or is_shape))
    return replace(array, declared=declared, is_remark=is_remark)


def _body(text: str, start: int, end: int) -> str:
    """Return an array's text, less the words that a log repeats at the start of each line."""
    body, lead = text[start:end], text[max(start - _CONTEXT, 0) : start].rpartition("\n")[2]
    pairs = enumerate(zip(lead, body.partition("\n")[2], strict=False))
    shared = next((at for at, (above, below) in pairs if above != below), len(lead))
    margin = re.match(r".*[:|]|.*(?:[A-Za-z>\])]| -)(?=\s)", lead[:shared])
    if margin and not is_number(margin[0].strip()):
        return body.replace("\n" + margin[0], "\n")
    return body


def _is_numeric(body: str) -> bool:
    """Whether a bracketed group is an array, if perhaps a damaged one, and not words or a dict."""
    head = _unwrapped(body[:_CONTEXT])[0]
    if re.match(r"""[\[{(\s]*+(?:["']|[A-Za-z_][\w.]*+[(\[{])""", head):
        return False
    words = re.findall(r"[^\s,\[\]{}()]+", head)
    return (
        2 * sum(word == "..." or bool(is_number(word)) for word in words) > len(words) or not words
    )


def _unwrapped(body: str) -> tuple[str, set[Format]]:
    """Return `body` with its elements as bare numbers, and the types that wrapped them."""
    if "(" not in body and "n" not in body:
        return body, set()
    pieces = _WRAPPED.split(_DECORATION.sub("", body))
    wrappers = set(map(str.lower, pieces[1::3])) - {"float", "int"}
    del pieces[1::3]
    types = (type_named(wrapper.rpartition("float2")[2]) for wrapper in wrappers)
    return "".join(pieces), set(filter(None, types))


def _of_c(before: str) -> Declared:
    """Read the text before an initialiser's brace, such as `static const float x[2][3] = `."""
    statement = re.split(r"[;{}\n]", before.rstrip())[-1].lower()
    words = re.findall(r"[a-z_][\w:]*", statement.partition("[")[0])
    if not statement.rstrip("= ").endswith(">"):
        words = words[:-1]  # the variable's name
    fmt = next(filter(None, (type_named(_C_VECTORS.get(word, word)) for word in words)), None)
    if "unsigned" in words:
        fmt = type_named(f"u{fmt or 'int32'}")
    if fmt is None:
        return Declared()
    lengths = re.findall(r"array<[^<>,]*,\s*(\d+)\s*>", statement)
    lengths = lengths or re.findall(r"\[([^\[\]]*)\]", statement)
    is_known = lengths and all(length.strip().isdecimal() for length in lengths)
    return Declared("exact", (fmt,), shape=numbers.lengths(",".join(lengths)) if is_known else None)


def _of_function(function: str) -> Declared:
    """A bare `array(` or `tensor(` is a library's printout; with its module, it is source code."""
    module, _, name = function.lower().rpartition(".")
    is_printout = not module or (module, name) == ("tf", "tensor")
    if name == "tensor" and not module:
        return Declared("torch", defaults=(FLOAT32, INT64))
    if module == "torch":
        for_whole = FLOAT32 if function == "torch.Tensor" else INT64
        return Declared("python", defaults=(FLOAT32, for_whole))
    is_32_bit = function in ("Array", "DeviceArray") or module in ("jnp", "jax.numpy", "tf", "mx")
    defaults = (FLOAT32, FORMATS["int32"]) if is_32_bit else (FLOAT64, INT64)
    return Declared("numpy" if is_printout else "python", defaults=defaults)


def _is_constructor(function: str) -> bool:
    return function.rpartition(".")[2].lower() in _CONSTRUCTORS or bool(_own_type(function))


def _own_type(function: str) -> Format | None:
    """Return the type that `np.float32`, `torch.HalfTensor` or `.half` is named after."""
    return type_named(function.removesuffix("Tensor")) if "." in function else None


def _python_type(name: str, declared: Declared) -> Format:
    if name in ("float", "int", "np.float", "np.int"):
        is_torch = declared.defaults == (FLOAT32, INT64)
        return FLOAT64 if is_torch and name == "float" else declared.defaults["int" in name]
    if code := re.fullmatch(r"[<>=|]?([fiu])([1248])", name):  # NumPy's codes count bytes
        name = f"{code[1]}{8 * int(code[2])}"
    return format_of(name)
