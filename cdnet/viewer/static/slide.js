// The slide page: the zoomable picture, its layers, and the top patches.
import { editor } from "./editor.js";
import { SlideMap } from "./map.js";

const panel = document.querySelector("#map");
const map = new SlideMap(panel, JSON.parse(panel.dataset.slide));
window.slideMap = map;

const readout = document.querySelector("#magnification");
map.onMove(() => (readout.textContent = `${map.magnification.toPrecision(map.magnification < 10 ? 2 : 3)}×`));

// The handlers are on the document, since the model's maps arrive after the page.
document.addEventListener("click", ({ target }) => {
  const data = target.closest("button")?.dataset ?? {};
  if (data.zoom === "fit") map.fit();
  else if (data.zoom === "full") map.zoomTo(map.fullMagnification);
  else if (data.zoom) map.zoomTo(Number(data.zoom));
  else if (data.patch) map.showPatch(...JSON.parse(data.patch));
});
document.addEventListener("input", ({ target }) => {
  const control = target.closest("[data-layer]");
  if (control) updateLayer(control);
});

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
