// Shows source, with a button that copies it.

function render({ model, el }) {
  el.classList.add("nt-code");
  el.innerHTML = '<p><b></b><button class="jupyter-button">Copy</button></p><pre></pre>';
  const [title, button, code] = ["b", "button", "pre"].map((tag) => el.querySelector(tag));
  function draw() {
    title.textContent = model.get("title");
    code.textContent = model.get("text");
    button.textContent = "Copy";
  }
  button.addEventListener("click", () => {
    // Not navigator.clipboard, which a server reached over plain HTTP does not get.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected: press Ctrl+C";
  });
  model.on("change:text", draw);
  draw();
  return () => model.off("change:text", draw);
}

export default { render };
