const PAPER = { width: 640, height: 720 };
const PANELS = { line: ".line-inspector", head: ".inspector", node: ".circuit" };
const menu = document.getElementById("model");
const chapters = [...document.querySelectorAll(".chapter")];
// For each model, its chosen line, head and node. Each entry of the history keeps a copy, which a reload doesn't lose.
let choices = {};

// Every anchor ends in its model's number. That of a choice reads #head-L0H1-0.
function address() {
  const [, kind, value] = location.hash.match(/^#(line|head|node)-(.+)-\d+$/) ?? [];
  const model = Number(location.hash.match(/-(\d+)$/)?.[1] ?? 0);
  return { kind, value, model: model < chapters.length ? model : 0 };
}

function showChoices(index) {
  const { line, head, node } = choices[index] ?? {};
  showNode(chapters[index], node);
  return Promise.all([showLine(chapters[index], line), showHead(chapters[index], head)]);
}

// Returns whether another model is now shown.
function followAddress() {
  const { kind, value, model } = address();
  choices = structuredClone(history.state ?? choices);
  if (kind) choices[model] = { ...choices[model], [kind]: value };
  history.replaceState(choices, "");
  const changed = chapters[model].classList.contains("away");
  for (const part of document.querySelectorAll("[data-model]")) part.classList.toggle("away", Number(part.dataset.model) !== model);
  if (menu) menu.selectedIndex = model;
  showChoices(model);
  return changed;
}

function goToAnchor(block = "start") {
  const { kind, model } = address();
  const target = kind ? chapters[model].querySelector(PANELS[kind]) : document.getElementById(location.hash.slice(1));
  target?.scrollIntoView({ block });
}

function choose(hash) {
  if (hash !== location.hash) history.pushState(null, "", hash);
  followAddress();
  goToAnchor("nearest");
}

// The shown model's first. The others' follow, since printing can't wait for them.
async function drawAll() {
  const first = chapters[address().model];
  for (const part of [first, ...document.querySelectorAll("#together"), ...chapters.filter((each) => each !== first)]) {
    if (chapters.includes(part)) await showChoices(chapters.indexOf(part));
    for (const plot of part.querySelectorAll(".plot")) {
      await drawFigure(plot);
      await new Promise((resolve) => setTimeout(resolve));
    }
    await Promise.all([...part.querySelectorAll(".attention")].map(drawPattern));
  }
  document.body.dataset.state = "ready";
}

function fitToPaper(isOnPaper) {
  for (const plot of document.querySelectorAll(".js-plotly-plot")) {
    const height = Math.min(PAPER.height, plot.clientHeight || PAPER.height);
    const own = plot.matches(".plot") ? parseFloat(plot.style.height) : null;
    Plotly.relayout(plot, isOnPaper ? { width: PAPER.width, height } : { width: null, height: own });
  }
}

menu?.addEventListener("change", () => {
  const sections = [...document.querySelectorAll("section")].filter((section) => !section.closest(".away"));
  const current = sections.findLast((section) => section.getBoundingClientRect().top < 120);
  const anchor = `${current?.id.replace(/-\d+$/, "")}-${menu.selectedIndex}`;
  location.hash = document.getElementById(anchor) ? anchor : `top-${menu.selectedIndex}`;
});
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]") ?? event.target.closest("tr[data-head]")?.querySelector("a");
  const hash = link?.getAttribute("href");
  if (/^#(line|head|node)-/.test(hash) && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    choose(hash);
  }
});
addEventListener("hashchange", () => {
  const isNew = !history.state;
  if (followAddress() || (isNew && address().kind)) goToAnchor();
});
for (const section of document.querySelectorAll(".attention")) {
  section.addEventListener("change", () => drawPattern(section));
}
for (const slider of document.querySelectorAll(".circuit input")) {
  slider.addEventListener("input", () => showChoices(address().model));
}
addEventListener("beforeprint", () => fitToPaper(true));
addEventListener("afterprint", () => fitToPaper(false));

// After a reload the browser restores the place itself.
followAddress();
if (performance.getEntriesByType("navigation")[0]?.type === "navigate") goToAnchor();
drawAll();
