// Shows the heatmap that Python drew, and reports keys, its width and the pointer's place.

const DRAG = 6; // pixels; a shorter movement is a click
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const KEYS = { "+": "close_in", "=": "close_in", "-": "widen", 0: "show_all", n: "next_worst" };
const HELP = "Arrows select, with Shift in leaps. + and − zoom, 0 shows all, N is the next worst.";
const SETTLE = 150; // ms that a width must last

function render({ model, el }) {
  el.classList.add("nt-canvas");
  el.tabIndex = 0;
  el.dataset.lmSuppressShortcuts = "true";
  el.setAttribute("role", "application");
  el.setAttribute("aria-label", `Heatmap. ${HELP}`);
  const [picture, band, readout, help] = ["picture", "band", "readout", "help"].map((name) => {
    const part = el.appendChild(document.createElement("div"));
    part.className = `nt-${name}`;
    return part;
  });
  help.textContent = HELP;
  const draw = () => (picture.innerHTML = model.get("picture"));
  model.on("change:picture", draw);
  draw();

  // The nearest point of the plot to the pointer, with the row and column there.
  function locate(event) {
    const plot = picture.querySelector(".plot")?.getBoundingClientRect();
    if (!plot) return null;
    const [top, bottom, left, right] = model.get("extent");
    const x = Math.min(Math.max(event.clientX, plot.left), plot.right - 0.01);
    const y = Math.min(Math.max(event.clientY, plot.top), plot.bottom - 0.01);
    const row = Math.floor(top + ((bottom - top) * (y - plot.top)) / plot.height);
    const column = Math.floor(left + ((right - left) * (x - plot.left)) / plot.width);
    return { x, y, at: [row, column], inside: x === event.clientX && y === event.clientY };
  }

  let start = null;
  const isDrag = (end) => Math.hypot(end.x - start.x, end.y - start.y) >= DRAG;
  const on = (name, handle) =>
    el.addEventListener(name, (event) => {
      const point = locate(event);
      if (point) handle(point, event);
    });

  on("pointerdown", (point, event) => {
    if (!point.inside || event.button !== 0) return;
    start = point;
    el.setPointerCapture(event.pointerId);
  });
  on("pointermove", (point) => {
    const names = model.get("names");
    const parts = point.at.map((i, k) => names[k] && `${names[k]}: ${i.toLocaleString("en")}`);
    readout.textContent = point.inside ? parts.filter(Boolean).join("   ") : "";
    if (!start || !isDrag(point)) return;
    const corner = el.getBoundingClientRect();
    Object.assign(band.style, {
      display: "block",
      left: `${Math.min(start.x, point.x) - corner.left}px`,
      top: `${Math.min(start.y, point.y) - corner.top}px`,
      width: `${Math.abs(point.x - start.x)}px`,
      height: `${Math.abs(point.y - start.y)}px`,
    });
  });
  on("pointerup", (point) => {
    if (start && isDrag(point)) model.send({ action: "frame", at: start.at, to: point.at });
    else if (start) model.send({ action: "pick", at: start.at });
  });
  on("lostpointercapture", () => {
    start = null;
    band.style.display = "none";
  });
  on("pointerleave", () => (readout.textContent = ""));
  on("dblclick", (point, event) => {
    event.stopPropagation();
    if (point.inside) model.send({ action: event.shiftKey ? "widen" : "close_in", at: point.at });
  });
  el.addEventListener("keydown", (event) => {
    const [at, action] = [ARROWS[event.key], KEYS[event.key.toLowerCase()]];
    if (!(at || action) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    model.send(at ? { action: event.shiftKey ? "leap" : "step", at } : { action });
  });

  let width = 0;
  let timer;
  const sizes = new ResizeObserver(() => {
    if (!el.clientWidth || el.clientWidth === width) return;
    clearTimeout(timer);
    timer = setTimeout(() => model.send({ action: "resize", width }), width ? SETTLE : 0);
    width = el.clientWidth;
  });
  sizes.observe(el);
  return () => {
    clearTimeout(timer);
    sizes.disconnect();
    model.off("change:picture", draw);
  };
}

export default { render };
