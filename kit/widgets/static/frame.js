// Runs in the sandboxed frame: starts Netron from the sources that it is sent, and draws one graph.

const tell = (message) => parent.postMessage(message, "*");
const scriptUrl = (source) => URL.createObjectURL(new Blob([source], { type: "text/javascript" }));

const darkRules = [...document.styleSheets]
  .flatMap((sheet) => [...sheet.cssRules])
  .filter((rule) => rule.media?.mediaText.includes("prefers-color-scheme: dark"));
const places = new Map(); // name -> Netron's object for it, and the graphs that it lies in
const boxes = new Map(); // drawn element -> Netron's object
let fills = new Map(); // Netron's object -> CSS colour
let view;

function behaveAsGuest() {
  // Netron takes the focus after every drawing, which would scroll the notebook to this cell.
  const focus = HTMLElement.prototype.focus;
  HTMLElement.prototype.focus = function () {
    if (document.hasFocus()) focus.call(this, { preventScroll: true });
  };
  addEventListener("pointerdown", () => window.focus(), true);
  const stayHere = (event) => event.target.closest("a:not([download])") && event.preventDefault();
  addEventListener("click", stayHere, true);

  // Netron waits for animation frames, and browsers send none to a frame that is out of sight.
  const nextFrame = requestAnimationFrame;
  window.requestAnimationFrame = (callback) => {
    let due = true;
    const once = () => {
      if (!due) return;
      due = false;
      callback(performance.now());
    };
    nextFrame(once);
    setTimeout(() => innerWidth > 0 && once(), 30);
  };

  // "Export as PNG" finds its styles by this address.
  Object.defineProperty(document.getElementById("grapher").sheet, "href", { value: "/grapher.css" });
}

function importerOf(modules) {
  const urls = {};
  const urlOf = (name) => {
    if (!modules[name]) throw new Error(`Netron's module ${name} is not bundled.`);
    return (urls[name] ??= scriptUrl(
      modules[name]
        .replace(/^(import .* from )'\.\/(.+)\.js'/gm, (_, head, used) => `${head}'${urlOf(used)}'`)
        .replace(/\bimport\('\.\/(.+?)\.js'\)/g, "importNetron('$1')"),
    ));
  };
  return async (name) => import(urlOf(name));
}

function offlineHost(Host, { modules, operators }) {
  const layoutWorker = `${modules.dagre.replace(/^export .*/m, "")}
    onmessage = ({ data }) => {
      dagre.layout(data.nodes, data.edges, data.layout, data.state);
      postMessage(data);
    };`;
  return new (class extends Host {
    async view(view) {
      this._view = view;
    }
    async start() {}
    event() {}
    exception() {}
    openURL() {}
    environment(name) {
      // An unpackaged Netron doesn't offer to report errors.
      return name === "packaged" ? false : super.environment(name);
    }
    require(id) {
      return importNetron(id.replace("./", ""));
    }
    async asset(name) {
      return name === "onnx-metadata.json" ? operators : null;
    }
    worker() {
      return new Worker(scriptUrl(layoutWorker));
    }
  })();
}

function index(graph, outer) {
  const path = [...outer, graph];
  for (const port of [...graph.inputs, ...graph.outputs]) {
    if (!places.has(port.name)) places.set(port.name, { value: port, path });
  }
  for (const node of graph.nodes) {
    places.set(node.name, { value: node, path });
    for (const argument of [...node.attributes, ...(node.blocks ?? [])]) {
      if (argument.type === "graph") index(argument.value, path);
    }
  }
}

function inkOn(fill) {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d");
  pixel.fillStyle = fill;
  pixel.fillRect(0, 0, 1, 1);
  const [red, green, blue] = pixel.getImageData(0, 0, 1, 1).data;
  return 0.3 * red + 0.59 * green + 0.11 * blue > 150 ? "#000" : "#fff";
}

function paint(value, element) {
  const fill = fills.get(value);
  element.classList.toggle("kit-coloured", Boolean(fill));
  if (!fill) return;
  element.style.setProperty("--kit-fill", fill);
  element.style.setProperty("--kit-ink", inkOn(fill));
}

// Netron draws afresh on each change of view, so boxes are painted and heard as they are built.
function watchBoxes(Node) {
  const build = Node.prototype.build;
  Node.prototype.build = function (...args) {
    build.apply(this, args);
    boxes.set(this.element, this.value);
    paint(this.value, this.element);
  };
  const heard = ({ target }) => {
    const value = boxes.get(target.closest(".graph-node, .graph-input, .graph-output"));
    if (value && !value.nodes) tell({ type: "click", name: value.name });
  };
  document.getElementById("target").addEventListener("click", heard, true);
}

const commands = {
  async open(sent) {
    window.importNetron = importerOf(sent.modules);
    const [{ View }, { Host }, { BinaryStream }, { Node }] = await Promise.all(
      ["view", "browser", "base", "grapher"].map(importNetron),
    );
    watchBoxes(Node);
    const host = offlineHost(Host, sent);
    view = new View(host);
    await view.start();
    for (const group of view._menu.items) {
      group.items &&= group.items.filter(({ label }) => !/&Open|Report/.test(label));
    }
    document.title = sent.title;
    const model = await view.open({
      identifier: "model.onnx",
      stream: new BinaryStream(new Uint8Array(sent.graph)),
      asset: (name) => host.asset(name),
      require: (id) => host.require(id),
      fetch: () => Promise.reject(new Error("Weights are not sent.")),
      error() {},
    });
    if (!model) throw new Error("The layout was cancelled.");
    // Most of Netron's top margin is too much for a cell.
    const target = document.getElementById("target");
    if (!target.scrollTop) target.scrollTop = 76;
    const [main] = model.modules;
    for (const definition of model.functions) index(definition, [main]);
    index(main, []);
    for (const [constant, reader] of sent.constants) {
      if (!places.has(constant)) places.set(constant, places.get(reader));
    }
  },

  colour(pairs) {
    fills = new Map();
    for (const [name, fill] of pairs) {
      const place = places.get(name);
      if (!place) continue;
      fills.set(place.value, fill);
      // A closed subgraph shows the colour of what it hides.
      for (const graph of place.path) if (!fills.has(graph)) fills.set(graph, fill);
    }
    for (const [element, value] of boxes) {
      if (element.isConnected) paint(value, element);
      else boxes.delete(element);
    }
  },

  async select(name) {
    const place = places.get(name);
    if (!place) return view.target?.select(null);
    if (view.activeTarget !== place.path.at(-1)) {
      while (await view.popTarget());
      for (const graph of place.path) await view.pushTarget(graph, null);
    }
    view.target.scrollTo(view.target.select([place.value]), "instant");
  },
};

function setTheme(dark) {
  for (const rule of darkRules) rule.media.mediaText = dark ? "all" : "not all";
  document.documentElement.style.colorScheme = dark ? "dark" : "light";
}

function showFailure(error) {
  document.getElementById("message-text").innerText = `Netron can't draw this: ${error.message}`;
  document.getElementById("message-button").style.display = "none";
  document.body.className = "alert";
}

let queue = Promise.resolve();
addEventListener("message", ({ source, data: { type, data } }) => {
  if (source !== parent) return;
  if (type === "theme") setTheme(data);
  // What comes before "open" is sent again after it.
  else queue = queue.then(() => (view || type === "open") && commands[type](data)).catch(showFailure);
});
behaveAsGuest();
tell({ type: "ready" });
