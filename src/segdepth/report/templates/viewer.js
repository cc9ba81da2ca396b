"use strict";

const HIDDEN = [40, 44, 52];
const HATCH = [[246, 246, 246], [200, 200, 200]];
const MOST_NAMES = 8;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const photo = (exhibit, alt) => element("img", { src: `data:image/jpeg;base64,${exhibit.photo}`, alt });
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)} %` : "–");

// Undoes `pack` of exhibits.py.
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
  const canvas = element("canvas", { width, height, role: "img", ariaLabel: layer.title });
  if (width < 200) canvas.style.imageRendering = "pixelated";
  const value = element("b");
  const figure = element("figure", {}, element("figcaption", {}, `${layer.title} `, value), canvas, keyOf(layer, indices));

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
  return { layer, indices, figure, value, paint };
}

// Every map of the frame names what it has under the pointer.
function follow(picture, maps, [height, width]) {
  const name = (event) => {
    const box = picture.getBoundingClientRect();
    const cell = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
    const at = cell((event.clientY - box.top) / box.height, height) * width + cell((event.clientX - box.left) / box.width, width);
    for (const map of maps) map.value.textContent = map.layer.names[map.indices[at]];
  };
  picture.addEventListener("pointermove", name);
  picture.addEventListener("pointerdown", name);
  picture.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "mouse") for (const map of maps) map.value.textContent = "";
  });
}

async function viewOf(view, exhibit) {
  const maps = await Promise.all(view.layers.map((layer) => mapOf(layer, exhibit.size)));
  const image = element("figure", {}, element("figcaption", {}, "image"), photo(exhibit, `Frame ${exhibit.id}`));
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
  let views = [];
  let chosen;

  function slide() {
    viewer.querySelector(".slider b").textContent = slider.ariaValueText = `${slider.value} %`;
    for (const view of views) view.hide(slider.valueAsNumber);
  }

  async function show(exhibit, button) {
    chosen = exhibit;
    viewer.ariaBusy = "true";
    for (const each of frames.children) each.ariaPressed = String(each === button);
    const made = await Promise.all(exhibit.views.map((view) => viewOf(view, exhibit)));
    if (chosen !== exhibit) return;
    views = made;
    viewer.querySelector(".views").replaceChildren(...views.map((view) => view.section));
    viewer.querySelector(".readings").replaceChildren(...views.map((view) => view.output));
    const maps = views.flatMap((view) => view.maps);
    for (const picture of viewer.querySelectorAll(".layers :is(img, canvas)")) follow(picture, maps, exhibit.size);
    slide();
    viewer.ariaBusy = "false";
  }

  function list() {
    const exhibits = results[select.selectedIndex][1];
    const buttons = exhibits.map((exhibit) => {
      const button = element("button", { type: "button" }, photo(exhibit, ""), element("b", {}, exhibit.reason), exhibit.id);
      button.addEventListener("click", () => show(exhibit, button));
      return button;
    });
    frames.replaceChildren(...buttons);
    // Another result opens at the same frame, if it has it.
    buttons[Math.max(0, exhibits.findIndex((exhibit) => exhibit.id === chosen?.id))]?.click();
  }

  select.append(...results.map(([name]) => element("option", {}, name)));
  select.parentElement.hidden = results.length < 2;
  select.addEventListener("change", list);
  slider.addEventListener("input", slide);
  if (results.length) list();
}

document.querySelectorAll(".viewer").forEach(start);
