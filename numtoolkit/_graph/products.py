"""What can be told about a product's operands, its scale and its bias without running it."""

from collections.abc import Collection

from numtoolkit._floats.formats import Format
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import sources_of, unviewed


def terms_after_a_bias(node: Node) -> int:
    """If this adds a vector to a product, its length: a kernel may start its sum from the bias."""
    product, bias = unviewed(node.args[0]), node.args[1]
    if product.is_map("mul"):  # by a scale that can be folded into the weights
        product = unviewed(product.args[0])
    if node.op != "add" or product.kind != "contract" or max(bias.shape, default=1) < bias.size:
        return 0
    return product.length


def quantised_source(operand: Node) -> Node | None:
    """The stored tensor that an operand is, once the scales that multiply it are set aside."""
    while len(sources := sources_of(operand)) == 1 and sources[0].is_map("mul", "div"):
        factors = sources[0].args[: 1 + (sources[0].op == "mul")]
        operand = max(factors, key=lambda factor: max(one.size for one in sources_of(factor)))
    is_stored = len(sources) == 1 and sources[0].kind in ("input", "constant", "convert")
    return sources[0] if is_stored else None


def operand_format(product: Node) -> Format | None:
    """The finer of a product's two stored float types; None if either operand is computed."""
    sources = [quantised_source(operand) for operand in product.args]
    formats = [source.format for source in sources if source is not None and source.format]
    if len(formats) < 2 or any(fmt.is_integer for fmt in formats):
        return None
    return max(formats, key=lambda fmt: fmt.precision)


def scaled_products(nodes: Collection[Node]) -> set[Node]:
    """The products of stored operands whose result is multiplied by a number.

    Kernels often scale an operand instead, and must then round it again.
    """
    found = set()
    for node in nodes:
        if node.is_map("mul", "div") and any(arg.size == 1 for arg in node.args):
            inner = sources_of(max(node.args, key=lambda arg: arg.size))
            found |= {one for one in inner if one.kind == "contract"}
    return found
