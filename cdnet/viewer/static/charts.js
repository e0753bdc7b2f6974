// Draws the charts of a comparison of runs.

for (const element of document.querySelectorAll("[data-chart]")) {
  const { axes, lines } = JSON.parse(element.dataset.chart);
  const plot = Bokeh.Plotting.figure({ width: 390, height: 320, tools: [], toolbar_location: null });
  // Bokeh would read a user's text between dollar signs as a formula.
  [plot.xaxis.axis_label, plot.yaxis.axis_label] = axes.map((text) => new Bokeh.PlainText({ text }));
  plot.axis.axis_label_text_font_style = "normal";
  for (const { name, colour, style, x, y } of lines) {
    const shared = { x, y, color: colour, legend_label: name };
    if (style === "dots") plot.scatter({ ...shared, size: 5, alpha: 0.6 });
    else if (style === "line") plot.line({ ...shared, line_width: 2 });
    else plot.step({ ...shared, mode: "after", line_width: 2, line_dash: style === "steps" ? "solid" : "dashed" });
  }
  const { legend } = plot;
  plot.center = plot.center.filter((part) => part !== legend);
  legend.setv({ orientation: "horizontal", ncols: 3, border_line_color: null, location: "center", padding: 0 });
  legend.spacing = 14;
  plot.add_layout(legend, "below");
  Bokeh.Plotting.show(plot, element);
}
