"""Finding the bracketed arrays in a text, and reading their nesting."""

import math
import re
from dataclasses import dataclass, replace

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import MAX_NESTING, MAX_RANK, are_counts
from numtoolkit._files.text import declarations
from numtoolkit._files.text.numbers import ELIDED, NUMBER, Declared, Printout, is_number, is_whole

# Lines such as `out[3] = 1.5`, which are a table's: only whole numbers in their brackets.
_INDEXED_ROW = r"(?:[^][{}()\n]*+(?<![=:] )(?:[\[(][\d ,]*+[])]))++[^][{}()\n]++(?<=[\w.;])(?:\n|$)"
INDEXED_ROWS = re.compile(rf"^(?=.*[\d.] *;?$)(?:{_INDEXED_ROW}){{2,1000}}", re.MULTILINE)

_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_BRACKET = re.compile(r"[\[\]{}()]")
_NO_BRACKETS = str.maketrans("[]()", "    ")
_BEFORE_GROUP = re.compile(rf"\s*+(?=\[[\s\[]*+(?:{NUMBER}|\.\.\.))")
_BARE_VALUES = re.compile(r"""[^\n"']+""")
_START = re.compile(
    rf"(?P<xla>{declarations.XLA_SHAPE})\s*"
    r"|(?P<call>(?<![\w.])[\w.]++)\(\s*(?:(?:data|object)\s*=\s*)?|[\[{(]"
)
_SCALAR = re.compile(rf"(?:{NUMBER})(?![\w.])")
_LABEL = re.compile(r"""([A-Za-z_][\w.]*+)["'`*]*+(?:\[\w*\]|\s*+\([^()]*\))*+\s*+[:=]?\s*+$""")
_LOG_PREFIX = re.compile(r"\w:\d+\]$")  # glog's ends in "file.cc:45]"
_UPDATE = r"(?:(?:[-+*/%@]|\*\*|//)=|\[[^\]\n]{0,80}\]\s*[-+*/]?=(?!=))"  # x *= 2, or x[0] = 2
_MARGIN = re.compile(r".*[:|]|.*(?:[A-Za-z>\])]| -)(?=\s)")
_CONTEXT = 160  # characters looked at before an array, for its label or declaration

# Elements written as small expressions, and how they reduce to a number.
_WRAPPED = re.compile(
    rf"""(?<![\w.:])(?P<type>[A-Za-z_][\w.:<>]*+)\(\s*["']?(?P<number>{NUMBER})["']?\s*\)"""
)
_WRAPPER = re.compile(r"float|half|double|bf16|int\d*(_t)?>?$|fromhex")
_DECORATION = re.compile(
    r"\b(?:np|numpy|jnp|math|torch)\.(?=(?i:inf|nan))|\((?:float|double|_*half|_Float16)\)"
)


@dataclass(frozen=True)
class Literal:
    """Where an array is in a text, and what the words around it say."""

    text: str
    start: int
    end: int
    name: str
    declared: Declared
    is_remark: bool = False  # a few whole numbers among words, such as a shape or a log's prefix
    is_open: bool = False  # the outermost brackets are left out

    @property
    def is_declared(self) -> bool:
        return self.declared != Declared()

    def parse(self) -> Printout:
        body, element_types = _unwrapped(_body(self.text, self.start, self.end))
        if self.is_open:
            body = f"[{body}]"
        if ";" in body and re.fullmatch(r"\[[^][]*\]", body):  # it ends a row, as in MATLAB
            body = "[" + re.sub(r";(?!\s*\])", "][", body).replace(";", "") + "]"
        if "..." in body:
            raise self._refusal(ELIDED)
        if self.declared.objection:
            raise self._refusal(self.declared.objection)
        changed = rf"\b{re.escape(self.name)}\s*{_UPDATE}"
        if self.name and re.search(changed, self.text[self.end : self.end + _CONTEXT]):
            raise self._refusal(f"{self.name} is then changed, and code is never run. Print it.")
        if body[0] == "{" and (octal := re.search(r"[{,\s][-+]?(0\d+)[\s,}]", body)):
            raise self._refusal(f"C reads {octal[1]} as octal. Write it without the leading zero.")
        tokens, shape = self._nesting(body)
        declared = self.declared
        if element_types and not self.is_declared:
            declared = replace(declared, writer="exact", dtypes=element_types)
        elif not self.is_declared and body[0] == "[" and "," not in body:
            declared = replace(declared, writer="numpy")
        if declared.shape is not None:
            shape = self._reshaped(len(tokens), declared.shape)
        return Printout(self.name, tokens, shape, declared)

    def _nesting(self, body: str) -> tuple[list[str], tuple[int, ...]]:
        tokens: list[str] = []
        levels: list[list[tuple[int, ...]]] = [[]]  # the shapes found so far in each open bracket
        position = 0
        for piece in re.split(r"([\[\]{}()])", body):
            position += piece.count("\n")
            if piece in _CLOSERS:
                levels.append([])
            elif piece in _CLOSERS.values() and len(levels) > 1:
                items = levels.pop()
                levels[-1].append((len(items), *(items[0] if items else ())))
                if len(levels) > MAX_RANK:
                    raise self._refusal(f"Brackets nest past the limit of {MAX_RANK}. Flatten it.")
                if odd := {*items} - {*items[:1]}:
                    raise self._ragged(items[0], odd.pop(), position)
                if len(levels[-1]) > 1 and levels[-1][-1] != levels[-1][0]:
                    raise self._ragged(levels[-1][0], levels[-1][-1], position)
            else:
                row = self._row(piece, position)
                tokens += row
                levels[-1] += [()] * len(row)
        if len(levels) > 1 or len(levels[0]) != 1:
            raise self._refusal("A bracket is never closed: the text is cut short. Copy all of it.")
        return tokens, levels[0][0]

    def _row(self, piece: str, lines_down: int) -> list[str]:
        row = piece.replace(",", " ").split()
        for token in row:
            if not is_number(token):
                lines_down -= piece[piece.index(token) :].count("\n")
                raise self._refusal(
                    f"{token[:40]!r} is not a number, and code is never run. Write out the value.",
                    lines_down,
                )
        if "," in piece and piece.strip().strip(",").count(",") != max(len(row) - 1, 0):
            raise self._refusal(
                f"The row {piece.strip()[:60]!r} has a missing or an extra comma. Separate every "
                "value in the same way, and use a point for decimals.",
                lines_down,
            )
        return row

    def _reshaped(self, count: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape.count(-1) == 1 and (others := -math.prod(shape)) > 0:
            shape = tuple(count // others if length == -1 else length for length in shape)
        if not are_counts(shape) or math.prod(shape) != count:
            raise self._refusal(
                f"The shape is given as {shape}, but {count} values follow. Copy all of them."
            )
        return shape

    def _ragged(self, one: tuple[int, ...], other: tuple[int, ...], lines_down: int) -> InputError:
        return self._refusal(
            f"The rows are ragged: one has shape {one} and another {other}. Check for a missing "
            "value or bracket.",
            lines_down,
        )

    def _refusal(self, message: str, lines_down: int = 0) -> InputError:
        line = self.text.count("\n", 0, self.start) + 1 + lines_down
        return InputError(f"line {line}: {message}")


def find_literals(text: str) -> list[Literal]:
    if not any(sign in text for sign in "[]{}(="):
        return []
    text = INDEXED_ROWS.sub(lambda rows: rows[0].translate(_NO_BRACKETS), text)
    ends = _matching_brackets(text)
    last_opening = max(ends, default=-1)
    statements = [
        statement
        for pattern, needed in zip(declarations.BEFORE_ARRAY, ("x", "= {"), strict=True)
        if needed in text
        for statement in pattern.finditer(text)
    ]
    literals, position = [], 0
    for statement in (*sorted(statements, key=re.Match.start), None):
        stop = statement.start() if statement else last_opening + _CONTEXT
        while start := _START.search(text, position, stop) if ends else None:
            literal, position = _literal_at(text, start, ends)
            literals += [literal] if literal else []
        if statement and statement.start() >= position:
            literals.append(_stated_literal(text, statement, ends))
            position = literals[-1].end
    return literals


def _stated_literal(text: str, statement: re.Match[str], ends: dict[int, int]) -> Literal:
    """The groups in brackets that follow a statement of type and shape, or else the bare values."""
    start = end = statement.end()
    while (gap := _BEFORE_GROUP.match(text, end)) and gap.end() in ends:
        end = ends[gap.end()]
    if end == start and (values := _BARE_VALUES.match(text, start)):
        end = values.end()
    before = text[max(statement.start() - _CONTEXT, 0) : statement.start()]
    name = statement.groupdict().get("name") or _name(before)
    return Literal(text, start, end, name, declarations.of_statement(statement), is_open=True)


def _matching_brackets(text: str) -> dict[int, int]:
    """Where each opening bracket's group ends: at the end of the text, if it is never closed."""
    ends, unclosed = {}, []
    for bracket in _BRACKET.finditer(text):
        if bracket[0] in _CLOSERS:
            unclosed.append(bracket.start())
            if len(unclosed) > MAX_NESTING:
                raise InputError(f"Brackets nest past the limit of {MAX_NESTING}. Flatten them.")
        elif unclosed:
            ends[unclosed.pop()] = bracket.end()
        elif bracket[0] != ")" and not _LOG_PREFIX.search(text, bracket.end() - 21, bracket.end()):
            line = text.count("\n", 0, bracket.start()) + 1
            raise InputError(
                f"line {line}: A {bracket[0]!r} closes nothing, so the start of the text is cut "
                "off. Copy all of it."
            )
    return ends | dict.fromkeys(unclosed, len(text))


def _literal_at(
    text: str, start: re.Match[str], ends: dict[int, int]
) -> tuple[Literal | None, int]:
    """The array that begins at `start`, if one does, and where to look for the next."""
    before = text[max(start.start() - _CONTEXT, 0) : start.start()]
    opening = start.end() if start["xla"] or start["call"] else start.start()
    scalar = _SCALAR.match(text, opening)
    end = ends.get(opening) or (scalar.end() if scalar else opening)

    if start["xla"]:
        declared = declarations.of_xla(start[0])
        if not (text.startswith("{", opening) or (scalar and declared.shape == ())):
            return None, start.end()
        return Literal(text, opening, end, _name(before), declared), end

    if start["call"]:
        function, call_end = start["call"], ends[start.end("call")]
        if declarations.ABOUT_SHAPE.search(function):
            return None, call_end
        is_builder = declarations.builds_array(function)
        if not (end > opening if is_builder else text.startswith(("[", "{"), opening)):
            return None, start.end()
        if not is_builder and not _is_numeric(_body(text, opening, end)):
            return None, start.end()
        declared, after = declarations.of_call(function, before, text, end, call_end, ends)
        return Literal(text, opening, end, _name(before), declared), after

    return _bare_literal(text, opening, end, before)


def _bare_literal(text: str, opening: int, end: int, before: str) -> tuple[Literal | None, int]:
    """As `_literal_at`, for brackets with no call or XLA shape to say that they are an array."""
    bracket = text[opening]
    line_before = before.rpartition("\n")[2]
    line_after = text[end : end + _CONTEXT].partition("\n")[0]
    is_attached = bool(re.search(r"[\w\]]$", before[-1:]))
    body = _body(text, opening, end)
    if bracket == "[" and is_attached and not re.search(r"\d\.\d", body):
        return None, end  # a subscript, or a C array's length
    is_alone = not re.search(r"\w", line_before + line_after)
    is_assigned = line_before.rstrip().endswith(("=", ":"))
    if not _is_numeric(body) or (bracket == "(" and not (is_alone or is_assigned)):
        return None, opening + 1
    declared = declarations.of_c(before) if bracket == "{" else Declared()
    if bracket == "[" and is_attached:
        declared = declarations.of_prefix(before)
    are_few_integers = len(body) < 60 and all(map(is_whole, body[1:-1].replace(",", " ").split()))
    is_aside = not (is_alone or is_assigned) and (bracket == "[" or is_attached)
    is_aside &= declared == Declared()
    if declarations.is_computed("", line_after) or (is_assigned and line_after.startswith("[")):
        declared = Declared(objection=declarations.ARITHMETIC)
    is_shape = bracket == "(" or bool(declarations.ABOUT_SHAPE.search(line_before[-20:]))
    is_remark = are_few_integers and (is_aside or is_shape)
    is_remark |= body[0] + body[-1] in ("[)", "(]")  # a half-open interval
    return Literal(text, opening, end, _name(before), declared, is_remark), end


def _body(text: str, start: int, end: int) -> str:
    """An array's text, less the words that a log repeats at the start of each of its lines."""
    body = text[start:end]
    if second := text.find("\n", start, end) + 1:
        lead = text[max(start - 2 * _CONTEXT, 0) : start].rpartition("\n")[2]
        pairs = zip(lead, text[second : second + len(lead)], strict=False)
        shared = next((at for at, (one, other) in enumerate(pairs) if one != other), len(lead))
        margin = _MARGIN.match(lead[:shared])
        if margin and not is_number(margin[0].strip()):
            return body.replace("\n" + margin[0], "\n")
    return body


def _name(before: str) -> str:
    label = _LABEL.search(before[-80:])
    return label[1] if label else ""


def _is_numeric(body: str) -> bool:
    """Whether a bracketed group is an array, if perhaps a damaged one, and not words or a dict."""
    head = _unwrapped(body[:400])[0]
    if re.match(r"""[\[{(\s]*+(?:["']|[A-Za-z_][\w.]*+[(\[{])""", head):
        return False
    words = re.findall(r"[^\s,\[\]{}()]+", head)
    numbers = [word for word in words if word == "..." or is_number(word)]
    return 2 * len(numbers) > len(words) or not words


def _unwrapped(body: str) -> tuple[str, tuple[str, ...]]:
    """`body` with the likes of `np.float32(1.5)` and `-np.inf` as numbers, and their one dtype."""
    if "(" not in body and "n" not in body:
        return body, ()
    types = set()

    def number(call: re.Match[str]) -> str:
        if not _WRAPPER.search(call["type"]):
            return call[0]
        types.add(call["type"])
        return call["number"]

    body = _WRAPPED.sub(number, _DECORATION.sub("", body))
    dtypes = {declarations.element_dtype(name) for name in types} - {""}
    return body, tuple(dtypes) if len(dtypes) == 1 else ()
