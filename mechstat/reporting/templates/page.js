"use strict";
const CONFIG = { responsive: true, displayModeBar: "hover", displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
const read = (script) => JSON.parse(script.textContent);
const LOOK = read(document.getElementById("look"));
const visible = (element) => !element.closest("[hidden]");

function drawFigure(plot) {
  const { data, layout } = read(plot.nextElementSibling);
  return Plotly.react(plot, data, layout, CONFIG);
}

function drawPattern(section) {
  const { shape, levels, labels } = read(section.querySelector("script"));
  const [, layers, heads, rows, columns] = shape;
  const [episode, layer, head] = [...section.querySelectorAll("select")].map((select) => select.selectedIndex);
  const bytes = atob(levels);
  const start = ((episode * layers + layer) * heads + head) * rows * columns;
  const roots = Array.from({ length: rows }, (_, row) =>
    Array.from({ length: columns }, (_, column) => bytes.charCodeAt(start + row * columns + column) / 255));
  const marks = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 1];
  const trace = {
    type: "heatmap",
    z: roots,
    x: labels[episode],
    y: labels[episode].slice(-rows),
    zmin: 0,
    zmax: Math.max(0.1, ...roots.map((row) => Math.max(...row))),
    customdata: roots.map((row) => row.map((root) => root * root)),
    hovertemplate: "%{y} attends to %{x}: %{customdata:.3f}<extra></extra>",
    colorscale: LOOK.scale,
    colorbar: { thickness: 10, tickvals: marks.map(Math.sqrt), ticktext: marks, title: { text: "attention", side: "right" } },
  };
  const plot = section.querySelector(".pattern");
  const nticks = Math.floor(plot.clientWidth / 22);
  const axis = (text) => ({ title: { text }, type: "category", showgrid: false, nticks, tickfont: { size: 10 } });
  const layout = {
    template: LOOK.template,
    height: Math.max(340, 0.85 * plot.clientWidth),
    margin: { t: 26 },
    xaxis: { ...axis("attended to"), tickangle: -90 },
    yaxis: { ...axis("attending"), autorange: "reversed" },
  };
  return Plotly.react(plot, [trace], layout, CONFIG);
}

// Plotly can't measure a hidden element, so a model's figures are drawn when it is chosen.
async function drawVisible() {
  document.body.dataset.state = "drawing";
  for (const plot of [...document.querySelectorAll(".plot")].filter(visible)) {
    await drawFigure(plot);
    await new Promise((resolve) => setTimeout(resolve));
  }
  await Promise.all([...document.querySelectorAll(".attention")].filter(visible).map(drawPattern));
  document.body.dataset.state = "ready";
}

for (const section of document.querySelectorAll(".attention")) {
  section.addEventListener("change", () => drawPattern(section));
}
document.getElementById("model")?.addEventListener("change", ({ target }) => {
  document.querySelectorAll(".chapter").forEach((chapter, index) => (chapter.hidden = index !== target.selectedIndex));
  drawVisible();
});
drawVisible();
