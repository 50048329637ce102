// Everything from the dataset enters the page through textContent, never as markup.
"use strict";

const PER_PAGE = 120;
const $ = (id) => document.getElementById(id);
const chunks = new Map();
let images = [], found = [], chunkSize = 1, page = 0, opened = 0;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A box is [y_min, x_min, y_max, x_max], from 0 to 1000.
function picture(image, src, boxes) {
  const frame = element("div", { className: "frame" }, element("img", { src, alt: "", loading: "lazy" }));
  const longer = Math.max(image.width, image.height);
  Object.assign(frame.style, { width: `${100 * image.width / longer}%`, height: `${100 * image.height / longer}%` });
  for (const { bbox: [top, left, bottom, right], label } of boxes) {
    const box = element("div", { className: "box" }, label ? element("b", { textContent: label }) : "");
    Object.assign(box.style, {
      top: `${top / 10}%`, left: `${left / 10}%`, height: `${(bottom - top) / 10}%`, width: `${(right - left) / 10}%`,
    });
    frame.append(box);
  }
  return element("div", { className: "stage" }, frame);
}

function showPage(wanted) {
  const pages = Math.max(1, Math.ceil(found.length / PER_PAGE));
  page = Math.min(Math.max(Math.floor(wanted) || 0, 0), pages - 1);
  const first = page * PER_PAGE;
  $("grid").replaceChildren(...found.slice(first, first + PER_PAGE).map((image, offset) => element(
    "button", { className: "card", onclick: () => showDetail(first + offset) },
    picture(image, image.thumbnail, image.boxes.map((bbox) => ({ bbox }))),
    element("span", { textContent: image.prompt || image.id }),
  )));
  $("count").textContent = `${found.length.toLocaleString("en")} of ${images.length.toLocaleString("en")} images`;
  $("page").value = page + 1;
  $("pages").textContent = pages;
  $("previous").disabled = page === 0;
  $("next").disabled = page === pages - 1;
  scrollTo(0, 0);
}

function matches(image, word) {
  return image.text.includes(word) || (word.length >= 8 && image.id.startsWith(word));
}

function search() {
  const words = $("search").value.normalize().toLowerCase().split(/\s+/);
  found = images.filter((image) => words.every((word) => matches(image, word)));
  showPage(0);
}

function showDetail(position) {
  const image = found[position];
  if (!image) return;
  opened = position;
  const chunk = Math.floor(image.number / chunkSize);
  if (!chunks.has(chunk)) {
    document.head.append(element("script", { src: `.imgx/gallery/records-${chunk}.js`, charset: "utf-8" }));
    return;
  }
  const { file_name, prompt, scene, ...fields } = chunks.get(chunk)[image.number % chunkSize];
  const parsed = parse(scene);
  const boxed = image.boxes.length ? parsed.compositional_deconstruction.elements.filter((item) => item.bbox) : [];
  const address = `./${file_name.split("/").map(encodeURIComponent).join("/")}`;
  const boxes = boxed.map((item) => ({ bbox: item.bbox, label: item.text ?? item.desc }));
  $("picture").replaceChildren(picture(image, address, boxes));
  $("original").href = address;
  $("prompt").textContent = prompt;
  $("fields").textContent = Object.entries(fields)
    .filter(([, value]) => value !== "").map(([name, value]) => `${name}: ${value}`).join("\n");
  $("scene").textContent = parsed ? JSON.stringify(parsed, null, 2).replace(/\[[\d\s,]+\]/g, oneLine) : scene;
  if (!$("detail").open) $("detail").showModal();
}

function parse(scene) {
  try {
    return JSON.parse(scene);
  } catch {
    return null; // a plain prompt has none
  }
}

function oneLine(numbers) {
  return numbers.replace(/\n\s*/g, " ");
}

// The data files call these two.
function onRecords(chunk, records) {
  chunks.set(chunk, records);
  showDetail(opened);
}

function onIndex(name, size, rows) {
  document.title = $("name").textContent = name;
  chunkSize = size;
  images = rows.map(([thumbnail, prompt, id, words, width, height, boxes], number) => {
    const name = /^[0-9a-f]{16}$/.test(id) ? "" : id; // or "bee" and "42" would be found inside hashes
    const text = `${prompt} ${name} ${words}`.normalize().toLowerCase();
    return { thumbnail, prompt, id, width, height, boxes, number, text };
  });
  search();
}

$("search").oninput = search;
$("previous").onclick = () => showPage(page - 1);
$("next").onclick = () => showPage(page + 1);
$("page").onchange = () => showPage($("page").value - 1);
$("toggle").onclick = () => $("boxes").click();
$("detail").onkeydown = ({ key }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step) showDetail(opened + step);
};
