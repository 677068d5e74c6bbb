"""Taking out what terminals, logs and comments put around the numbers. Lines keep their places."""

import re
from collections.abc import Callable

from numtoolkit._errors import InputError
from numtoolkit._files.text.numbers import NUMBER

CONTROLS = [chr(code) for code in (*range(9), *range(14, 26), *range(28, 32))]
PLAIN = str.maketrans({"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "∞": "inf"})
PLAIN |= str.maketrans(dict.fromkeys("…⋮⋱", "...") | {"\ufeff": "", "\u200b": ""})

XLA_TYPE = r"\b(?P<dtype>(?i:pred|[su]\d{1,2}|b?f\d{1,2}(?:e\dm\d\w*)?))\[(?P<lengths>[\d, ]*)\]"
IREE_TYPE = r"\b(?P<lengths>(?:\d++x)++)(?P<dtype>(?i:[a-z]{1,2})\d\w*+)="
_GGML_TYPE = r"(?<!\S)(\S++) = \((\w++)\) .{1,400} = \{([\d, ]++)\}"  # the innermost length first

# Each pattern comes after some text that it needs, which is far quicker to look for.
_Rewrite = tuple[str, str, str | Callable[[re.Match[str]], str]]
_COLOURS: list[_Rewrite] = [("\x1b", r"\x1b\[[\d;]*[mK]", ""), ("\x1a", "\x1a", "")]
_REWRITES: list[_Rewrite] = [
    ("E ", r"^E(?:(?=[ ]{3})|[ ]*$)", ""),  # pytest's margin
    ("`", r"^[ \t]*```\w*", ""),
    (">", r"^>+(?=[ ]|$)", ""),  # a quotation
    ("/", r"/\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/|//(?<!://).*", lambda m: "\n" * m[0].count("\n")),
    ("#", r"^[ \t]*#(?!N/A|[A-Z/0]+[!?]).*|#(?<=[ \t,]#)[ \t].*", ""),  # but not #DIV/0!
    ("(", r"\((?<=(?i:nan)\()\w*\)", ""),  # a NaN's payload
    # Each of these dialects becomes a stated type before one group in brackets.
    ("]{", r"\]\{[\d,]*(?::[^{}\n]*)?\}(?=\s*(?:\{|(?i:constant)\())", "]"),  # XLA's layout
    ("[]", rf"(\b(?=\w++\[\]){XLA_TYPE} *)(?P<value>{NUMBER})(?![\w.])", r"\1{\g<value>}"),
    ("X", r"X(?<=\dX)(?=(?:\d++[xX]){0,32}[A-Za-z]{1,2}\d\w{0,20}=)", "x"),
    ("x", rf"""({IREE_TYPE})(?P<rows>[^\n"']+(?:\n\s*\[[\[ ]*-?\d.*)*)""", r"\1[\g<rows>]"),
    ("= {", _GGML_TYPE, lambda m: f"{m[1]} = {'x'.join(m[3].split(', ')[::-1])}x{m[2]}="),
]

# A log's margin runs from the start of a line, over a stamp, to the last mark. Only words may
# stand between these, so that no value is lost with it.
CLOCK = r"\d\d?:\d\d:\d\d"
_DATE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})"
_DAY = rf"(?:{_DATE}|\d\d[-/]\d\d(?:[-/]\d\d)?|[A-Z][a-z]{{2}} +\d\d?|[IWEF]\d{{3,8}})"
_TIME = (
    rf"(?:{_DAY}[ Tt_,-]+)?"
    rf"(?:{CLOCK}(?:[.:]\d++|,\d{{3}}(?=[] :]))?|\d\d:\d\d(?:\.\d+)?(?=[ \t]+\S))"
    r"(?i:Z|[-+]\d\d:?\d\d| ?[AP]M| UTC)?"
)
_LEVEL = r"(?:TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL|[VDIWEF](?=[ :]))\b"
_SOURCE = r"[\w/.-]{1,200}(?:\.(?i:py|c|cc|cpp|cu|h|hpp|rs|go|jl)|:[\w<>]+(?=:\d+ - )):\d+\]?"
# As dmesg and Docker count them. Other numbers in brackets may be arrays of one element.
_SECONDS = r"(?:\[ *\d+\.(?:\d{6}\]:?(?= +[^\s\[])|\d+[sS]\]:?)|\#\d+ \d+\.\d+)"
_STAMP = rf"(?:\[[^][\n]{{0,40}}?{CLOCK}[^][\n]{{0,200}}\]|{_TIME}|{_DATE}|{_SECONDS})"
_MARK = rf"(?:{_STAMP}|(?:\d+ +){{0,2}}(?:\[ *{_LEVEL} *\]|{_LEVEL}|\[?{_SOURCE}))(?![\w.])"
_NAME = r"(?!(?i:nan|inf(?:inity)?|true|false)\b)[A-Za-z_]"
_RANK = r"\[(?:rank|default)\d+\]"  # as torchrun starts each line
_WORD = rf"(?:{_NAME}[\w./@-]*+|[\[(]{_NAME}[^][()\n]{{0,80}}[])]|[ \t|:,;]|-(?= ))"
_MARGIN = re.compile(
    rf"^({_WORD}{{0,40}}?(?:{_STAMP}(?![\w.])|{_RANK})(?:{_WORD}{{0,20}}?{_MARK}){{0,8}}"
    r"(?:[:,;\t]| +[-|:](?= |$))?)",
    re.MULTILINE,
)
_SAMPLE = 1 << 14  # characters at each end of a text


def cleaned(text: str) -> str:
    text = _rewritten(_COLOURS, text if text.isascii() else text.translate(PLAIN))
    if any(control in text for control in CONTROLS):
        raise InputError(
            "It holds binary data, not text. If these are raw elements, give the file the "
            "suffix .bin and say their dtype."
        )
    if _MARGIN.search(text[:_SAMPLE]) or _MARGIN.search(text[-_SAMPLE:].partition("\n")[2]):
        text = _without_margins(text)
    return _rewritten(_REWRITES, text)


def _rewritten(rewrites: list[_Rewrite], text: str) -> str:
    for needed, pattern, replacement in rewrites:
        if needed[0] in text and needed in text:
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def _without_margins(text: str) -> str:
    """The words stay if they differ from line to line: two ranks' lines may be interleaved."""
    pieces = _MARGIN.split(text)
    margins = " \0".join([*pieces[1::2], ""])  # some stamps count only with text after them
    words = re.sub(rf"(?<![\w.]){_MARK}", "", margins).split("\0")[:-1]
    tags = {margin: " ".join(re.findall(r"[^\s|:,;-]+", margin)) for margin in set(words)}
    are_alike = len({*tags.values()} - {""}) <= 1
    pieces[1::2] = ["" if are_alike or not tags[w] else f"{tags[w]}: " for w in words]
    pieces[2::2] = [piece.removeprefix(" ") for piece in pieces[2::2]]
    return "".join(pieces)
