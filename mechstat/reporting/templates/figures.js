"use strict";
const CONFIG = { responsive: true, displayModeBar: "hover", displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
const read = (script) => JSON.parse(script.textContent);
const LOOK = read(document.getElementById("look"));
// Under a finger, a drag must scroll the page.
const DRAG = matchMedia("(pointer: coarse)").matches ? false : "zoom";

function draw(plot, data, layout) {
  return Plotly.react(plot, data, { template: LOOK.template, dragmode: DRAG, ...layout }, CONFIG);
}

function drawFigure(plot) {
  const { data, layout } = read(plot.nextElementSibling);
  return draw(plot, data, layout);
}

// A spreadsheet runs a text that begins like a formula.
function csvCell(value) {
  if (value === null) return "";
  if (typeof value === "number") return value;
  const defused = /^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value;
  return `"${defused.replaceAll('"', '""')}"`;
}

// Plotly reads some HTML tags in every label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("$", "&#36;");

// For the figures that are drawn on demand, and so have no file of their own in the page.
function offerCsv(link, name, header, rows) {
  const { label, stem } = link.closest(".chapter").dataset;
  const lines = [["model", ...header], ...rows.map((row) => [label, ...row].map(csvCell))].map((cells) => `${cells.join(",")}\n`);
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  link.download = `${stem}-${name}.csv`;
}
