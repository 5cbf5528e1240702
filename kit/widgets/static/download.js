// Asks the kernel for each file in base64 chunks, for the browser to save. It follows requests.js.

function render({ model, el }) {
  const button = document.createElement("button");
  button.className = "jupyter-widgets jupyter-button widget-button";
  button.textContent = "Download";
  el.append(button);

  async function chunk(file, offset) {
    const text = atob(await ask(model, { file, offset }));
    return new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  }

  async function download(file, name, size) {
    const parts = [];
    for (let offset = 0; offset < size; offset += parts.at(-1).size) {
      button.textContent = `${Math.floor((100 * offset) / size)}%`;
      parts.push(new Blob([await chunk(file, offset)]));
    }
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
    link.download = name;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }

  button.onclick = async () => {
    button.disabled = true;
    try {
      for (const [file, [name, size]] of (await ask(model, {})).entries()) {
        await download(file, name, size);
      }
      button.textContent = "Download";
    } catch (error) {
      button.textContent = `Download failed: ${error.message}`;
    }
    button.disabled = false;
  };
}

export default { render };
