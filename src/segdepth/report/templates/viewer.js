
const HIDDEN = [40, 44, 52];
const HATCH = [[246, 246, 246], [200, 200, 200]];
const MOST_NAMES = 8;
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const KEY_STEPS = 40; // presses to cross a map

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const photo = (example, alt) => element("img", { src: `data:image/jpeg;base64,${example.photo}`, alt });
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)} %` : "–");

// Undoes `_pack` of evaluation/examples.py.
async function unpack(text) {
  const packed = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  const stream = packed.stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  for (let i = 1; i < bytes.length; i++) bytes[i] += bytes[i - 1];
  const count = bytes.length / 2;
  return Uint16Array.from({ length: count }, (_, i) => bytes[i] | (bytes[count + i] << 8));
}

function swatch(background) {
  const made = element("i");
  made.style.background = background;
  return made;
}

function keyOf(layer, indices) {
  const known = [...layer.colours.keys()].filter((index) => layer.colours[index]);
  if (layer.bar.length) {
    const bar = swatch(`linear-gradient(to right, ${layer.bar})`);
    const ends = [known[0], known.at(-1)].map((index) => element("span", {}, layer.names[index]));
    return element("div", { className: "key bar" }, bar, ...ends);
  }
  let listed = known;
  if (listed.length > MOST_NAMES) {
    const counts = new Uint32Array(layer.names.length);
    for (const index of indices) counts[index]++;
    listed = listed.filter((index) => counts[index]).sort((a, b) => counts[b] - counts[a]).slice(0, MOST_NAMES);
  }
  const entries = listed.map((index) => element("span", {}, swatch(layer.colours[index]), layer.names[index]));
  return element("div", { className: "key" }, ...entries);
}

async function mapOf(layer, [height, width]) {
  const indices = await unpack(layer.pixels);
  const colours = layer.colours.map((hex) => hex && [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  const canvas = element("canvas", { width, height, role: "img", ariaLabel: layer.title, tabIndex: 0 });
  if (width < 200) canvas.style.imageRendering = "pixelated";
  const value = element("b");
  const cursor = element("i", { hidden: true });
  const caption = element("figcaption", {}, `${layer.title} `, value);
  const figure = element("figure", {}, caption, element("div", { className: "map" }, canvas, cursor), keyOf(layer, indices));

  function paint(isHidden) {
    const picture = new ImageData(width, height);
    picture.data.fill(255);
    indices.forEach((index, i) => {
      const hatch = HATCH[Number((Math.floor(i / width) + (i % width)) % 6 < 2)];
      picture.data.set(layer.hides && isHidden(i) ? HIDDEN : colours[index] || hatch, 4 * i);
    });
    canvas.getContext("2d").putImageData(picture, 0, 0);
  }

  paint(() => false);
  return { layer, indices, figure, value, cursor, paint };
}

// A quantity is stored as one of a few levels, so its value is marked as rounded.
function valueAt({ layer, indices }, index) {
  const name = layer.names[indices[index]];
  return layer.bar.length && /^[-\d]/.test(name) ? `≈ ${name}` : name;
}

// Every map of the frame names its value at the pixel that the pointer or the arrow keys choose.
function trackPixel(pictures, maps, [height, width], status) {
  const clamp = (position, count) => Math.max(0, Math.min(count - 1, Math.floor(position)));
  let [row, column] = [height >> 1, width >> 1];

  function choose(newRow, newColumn) {
    [row, column] = [clamp(newRow, height), clamp(newColumn, width)];
    for (const map of maps) {
      map.value.textContent = valueAt(map, row * width + column);
      map.cursor.hidden = false;
      map.cursor.style.inset = `${(100 * (row + 0.5)) / height}% auto auto ${(100 * (column + 0.5)) / width}%`;
    }
  }

  function point({ target, clientX, clientY }) {
    const box = target.getBoundingClientRect();
    choose(((clientY - box.top) / box.height) * height, ((clientX - box.left) / box.width) * width);
  }

  function press(event) {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    const step = event.shiftKey ? 1 : Math.ceil(width / KEY_STEPS);
    choose(row + step * ARROWS[event.key][0], column + step * ARROWS[event.key][1]);
    status.textContent = maps.map((map) => `${map.layer.title} ${map.value.textContent}`).join(", ");
  }

  for (const picture of pictures) {
    picture.addEventListener("pointermove", point);
    picture.addEventListener("pointerdown", point);
    picture.addEventListener("focus", () => choose(row, column));
    picture.addEventListener("keydown", press);
  }
}

async function viewOf(view, example) {
  const maps = await Promise.all(view.layers.map((layer) => mapOf(layer, example.size)));
  const image = element("figure", {}, element("figcaption", {}, "image"), photo(example, `Frame ${example.id}`));
  const layers = element("div", { className: "layers" }, image, ...maps.map((map) => map.figure));
  const output = element("output");

  function hide(share) {
    const level = 100 - share;
    const ranked = view.kept.length > 0;
    const [kept, right] = ranked ? [view.kept[level], view.kept_right[level]] : [view.pixels, view.right];
    const among = ranked ? `of the ${percent(kept, view.pixels)} kept` : "of all pixels (no uncertainty given)";
    output.replaceChildren(`${view.title}: `, element("b", {}, percent(right, kept)), ` ${among} ${view.right_means}`);
    const percentiles = maps.at(-1).indices;
    if (ranked) for (const map of maps) if (map.layer.hides) map.paint((i) => percentiles[i] > level);
  }

  return { maps, output, hide, section: element("div", {}, element("h3", {}, view.title), layers) };
}

function start(viewer) {
  const results = JSON.parse(viewer.querySelector("script").textContent);
  const [select, slider, frames] = ["select", "input", ".frames"].map((name) => viewer.querySelector(name));
  const ids = [...new Set(results.flatMap(([, examples]) => examples.map((example) => example.id)))];
  const holders = (id) => results.filter(([, examples]) => examples.some((example) => example.id === id));
  const exampleOf = ([, examples], id) => examples.find((example) => example.id === id);
  let chosen = ids[0];
  let views = [];
  let latest = 0;

  function slide() {
    viewer.querySelector(".slider b").textContent = slider.ariaValueText = `${slider.value} %`;
    for (const view of views) view.hide(slider.valueAsNumber);
  }

  function updateButtons(result) {
    ids.forEach((id, index) => {
      const own = exampleOf(result, id);
      const button = frames.children[index];
      button.replaceChildren(photo(own ?? exampleOf(holders(id)[0], id), ""), element("b", {}, own?.reason ?? "from another result"), id);
      button.className = own ? "" : "absent";
      button.ariaPressed = String(id === chosen);
    });
  }

  // The frame stays chosen when the result changes, even if that result has no maps of it.
  async function show() {
    const request = ++latest;
    const result = results[select.selectedIndex];
    const example = exampleOf(result, chosen);
    viewer.ariaBusy = "true";
    updateButtons(result);
    const made = await Promise.all((example?.views ?? []).map((view) => viewOf(view, example)));
    if (request !== latest) return;
    views = made;
    viewer.querySelector(".readings").replaceChildren(...views.map((view) => view.output));
    viewer.querySelector(".views").replaceChildren(...views.map((view) => view.section));
    if (example) {
      const pictures = viewer.querySelectorAll(".layers :is(img, canvas)");
      trackPixel(pictures, views.flatMap((view) => view.maps), example.size, viewer.querySelector(".pixel"));
    } else {
      const names = holders(chosen).map(([name]) => name).join("; ");
      viewer.querySelector(".views").append(element("p", {}, `This page has the maps of frame ${chosen} only for: ${names}.`));
    }
    slide();
    viewer.ariaBusy = "false";
  }

  for (const id of ids) {
    frames.appendChild(element("button", { type: "button" })).addEventListener("click", () => {
      chosen = id;
      show();
    });
  }
  select.append(...results.map(([name]) => element("option", {}, name)));
  select.parentElement.hidden = results.length < 2;
  select.addEventListener("change", show);
  slider.addEventListener("input", slide);
  show();
}

document.querySelectorAll(".viewer").forEach(start);
