// The slide page: the zoomable picture, its layers, and the top patches.
import { editor } from "./editor.js";
import { SlideMap } from "./map.js";

const OPACITY_OVER_A_PATCH = 0.25;

// The map takes a moment to start, so a plain picture is shown first.
const overview = document.querySelector("#overview");
await overview.decode().catch(() => overview.remove());
await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));

const panel = document.querySelector("#map");
const map = new SlideMap(panel, JSON.parse(panel.dataset.slide), () => overview.remove());
window.slideMap = map;

const readout = document.querySelector("#magnification");
map.onMove(() => (readout.textContent = `${map.magnification.toPrecision(map.magnification < 10 ? 2 : 3)}×`));

// The handlers are on the document, since the model's maps arrive after the page.
document.addEventListener("click", ({ target }) => {
  const data = target.closest("button")?.dataset ?? {};
  if (data.zoom === "fit") map.fit();
  else if (data.zoom === "full") map.zoomTo(map.fullMagnification);
  else if (data.zoom) map.zoomTo(Number(data.zoom));
  else if (data.patch) showPatch(...JSON.parse(data.patch));
});
document.addEventListener("input", ({ target }) => {
  const control = target.closest("[data-layer]");
  if (control) updateLayer(control);
});

// A top patch has the strongest colour, which would hide its cells.
function showPatch(x, y, side) {
  for (const control of document.querySelectorAll("#maps [data-layer]")) {
    const slider = control.querySelector("[type=range]");
    slider.value = Math.min(slider.valueAsNumber, OPACITY_OVER_A_PATCH);
    updateLayer(control);
  }
  map.showPatch(x, y, side);
}

function updateLayer(control) {
  const isOn = control.querySelector("[type=checkbox]").checked;
  const opacity = control.querySelector("[type=range]").valueAsNumber;
  map.showLayer(control.dataset.layer, isOn, opacity);
}

async function loadMaps(section) {
  const response = await fetch(section.dataset.source).catch(() => null);
  if (response?.ok) {
    section.innerHTML = await response.text(); // The server has escaped every id and label.
    section.querySelectorAll("[data-layer]").forEach(updateLayer);
  } else {
    section.textContent = response ? await response.text() : "The viewer has stopped.";
  }
}

document.querySelectorAll("[data-layer]").forEach(updateLayer);
document.querySelectorAll("[data-source]").forEach(loadMaps);
editor(document.querySelector("#editor"), map);
map.start();
