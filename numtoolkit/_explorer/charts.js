// Shows charts that Python draws for the width at hand, and says where along one a click fell.

function render({ model, el }) {
  el.classList.add("nt-charts");
  const draw = () => (el.innerHTML = model.get("pictures"));
  el.addEventListener("click", ({ target, clientX }) => {
    if (!target.matches(".plot")) return;
    const { left, width } = target.getBoundingClientRect();
    model.send({ along: (clientX - left) / width });
  });
  const observer = new ResizeObserver(() => el.clientWidth && model.send({ width: el.clientWidth }));
  observer.observe(el);
  model.on("change:pictures", draw);
  draw();
  return () => {
    observer.disconnect();
    model.off("change:pictures", draw);
  };
}

export default { render };
