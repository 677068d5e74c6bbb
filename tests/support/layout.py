"""Whether a part of a page can be read, as a browser has laid it out."""

SMALLEST = 8.5  # pixels

_FAULTS = """(root, [smallest, scrolling]) => {
  const faults = [], edge = root.getBoundingClientRect().right;
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode, holder = node.parentElement, range = new Range();
    range.selectNode(node);
    const box = range.getBoundingClientRect();
    if (!node.data.trim() || !box.width || !holder.checkVisibility()) continue;
    const matrix = holder.getScreenCTM?.(), scale = matrix ? Math.hypot(matrix.a, matrix.b) : 1;
    const size = scale * parseFloat(getComputedStyle(holder).fontSize);
    if (size < smallest) faults.push(`${size} px: ${node.data}`);
    if (box.right > edge + 1 && !holder.closest(scrolling)) faults.push(`cut off: ${node.data}`);
  }
  return faults;
}"""


def layout_faults(locator, scrolling="none"):
    """Text that is too small, or past the right edge and not inside one of `scrolling`."""
    return locator.evaluate(_FAULTS, [SMALLEST, scrolling])
