// The form that corrects a slide's tissue, or excludes the slide.

const COLOURS = { add: "#0072b2", remove: "#d7191c" };

export function editor(form, map) {
  if (!form) return;
  let { strokes, number } = JSON.parse(form.dataset.edits);
  let isSaved = true;
  const { tool, excluded, reason, undo, save, message } = form.elements;

  const colour = { field: "colour" };
  const style = { fill_color: colour, fill_alpha: 0.25, line_color: colour, line_width: 2 };
  const drawn = map.addShapes(style, { colour: [] }).data_source;
  const sketch = map.addShapes({ fill_alpha: 0, line_color: "black", line_width: 2, line_dash: "dashed" });
  const pen = new Bokeh.FreehandDrawTool({ renderers: [sketch] });
  map.plot.add_tools(pen);

  function show() {
    const colours = strokes.map((stroke) => COLOURS[stroke.action]);
    drawn.data = { ...map.shapes(strokes.map((stroke) => stroke.points)), colour: colours };
    undo.disabled = !strokes.length;
    save.disabled = isSaved;
    reason.hidden = !excluded.checked;
    reason.required = excluded.checked;
    message.classList.toggle("wrong", !isSaved);
  }

  function change() {
    isSaved = false;
    message.value = "Not saved yet.";
    show();
  }

  // The pen reports its line when the mouse button is released.
  sketch.data_source.properties.data.change.connect(() => {
    const { xs, ys } = sketch.data_source.data;
    if (!xs.length) return;
    const points = Array.from(xs[0], (x, index) => map.toPixels([x, ys[0][index]]).map(Math.round));
    sketch.data_source.data = { xs: [], ys: [] };
    if (new Set(points.map(String)).size < 3) return;
    strokes.push({ action: tool.value, points });
    change();
  });

  form.addEventListener("input", ({ target }) => {
    if (target.name === "tool") (tool.value === "move" ? map.pan : pen).active = true;
    else change();
  });
  undo.addEventListener("click", () => {
    strokes.pop();
    change();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const state = () => JSON.stringify({ strokes, excluded: excluded.checked, reason: reason.value, number });
    const body = state();
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body };
    save.disabled = true;
    const response = await fetch(form.action, request).catch(() => null);
    if (response?.ok) {
      const saved = await response.json();
      isSaved = body === state(); // More may have been drawn meanwhile.
      number = saved.number;
      message.value = isSaved ? "Saved. The next run will use these edits." : "Not saved yet.";
    } else {
      message.value = `Not saved. ${response ? await response.text() : "The viewer has stopped."}`;
    }
    show();
  });
  window.addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
  show();
}
