// What choosing a line of the program, a head or a node of the circuit shows.
const MOST_EDGES_LISTED = 14;

function markChosen(chapter, attribute, value) {
  for (const element of chapter.querySelectorAll(`[data-${attribute}]:not(figure)`)) {
    element.setAttribute("aria-current", element.dataset[attribute] === value);
  }
}

function showLine(chapter, wanted) {
  const inspector = chapter.querySelector(".line-inspector");
  if (!inspector) return undefined;
  const lines = read(inspector.querySelector("script"));
  const index = Object.hasOwn(lines, wanted) && Number.isInteger(Number(wanted)) ? wanted : inspector.dataset.default;
  if (inspector.dataset.line === index) return undefined;
  inspector.dataset.line = index;
  markChosen(chapter, "line", index);
  const { names, proof, values, patterns } = lines[index];
  inspector.querySelector("h3").textContent = names;
  inspector.querySelector(".proof").textContent = proof;
  inspector.querySelector(".cropped").textContent = values.cropped;
  const points = values.series.flatMap(([name, grid]) =>
    grid.flatMap((row, coordinate) => row.map((value, place) => [name, values.places[place], coordinate, value])));
  offerCsv(inspector.querySelector(".csv"), `line-${index}`, ["variable", "place", "coordinate", "value"], points);

  const [left, right] = [inspector.querySelector(".values"), inspector.querySelector(".pair")];
  right.hidden = !patterns;
  [left, right].forEach((plot) => Plotly.purge(plot));
  return Promise.all([drawValues(left, values), patterns && drawPair(right, patterns, patterns.title, "the program")]);
}

function showHead(chapter, wanted) {
  const inspector = chapter.querySelector(".inspector");
  if (!inspector) return undefined;
  const heads = read(inspector.querySelector("script"));
  const head = heads.find((each) => each.name === wanted) ?? heads[0];
  if (inspector.dataset.head === head.name) return undefined;
  inspector.dataset.head = head.name;
  markChosen(chapter, "head", head.name);
  inspector.querySelector("h3").textContent = `${head.name}: ${head.description}`;
  inspector.querySelector(".formula").textContent = head.formula || "no formula: even attention";
  inspector.querySelector(".costs").textContent = head.costs;
  const { dests, sources, real, account, cropped } = head.patterns;
  inspector.querySelector(".cropped").textContent = cropped;
  const points = real.flatMap((row, dest) => row.map((value, source) => [dests[dest], sources[source], value, account[dest][source]]));
  offerCsv(inspector.querySelector(".csv"), head.name, ["dest", "source", "attention", "formula"], points);
  return drawPair(inspector.querySelector(".pair"), head.patterns, "the head", head.formula ? "its formula" : "even attention");
}

// With no node, the strongest edges. With one, all of its own, and the strongest others faintly.
function showNode(chapter, wanted) {
  const figure = chapter.querySelector(".circuit");
  if (!figure) return;
  const node = [...figure.querySelectorAll("[data-node]")].map((box) => box.dataset.node).find((name) => name.replace(" ", "_") === wanted);
  const count = figure.querySelector("input").valueAsNumber;
  const touches = ({ dataset }) => [dataset.source, dataset.owner].includes(node);
  figure.querySelector("output").textContent = count;
  markChosen(chapter, "node", node);
  figure.querySelectorAll(".edge").forEach((edge, rank) => {
    edge.dataset.state = touches(edge) ? "lit" : rank >= count ? "off" : node ? "faint" : "on";
  });
  const rows = [...figure.querySelectorAll("tbody tr")];
  const listed = (node ? rows.filter(touches) : rows.slice(0, count)).slice(0, MOST_EDGES_LISTED);
  for (const row of rows) row.hidden = !listed.includes(row);

  const caption = figure.querySelector(".chosen");
  const row = [...chapter.querySelectorAll("tr[data-head]")].find((each) => each.dataset.head === node);
  caption.hidden = !node;
  caption.querySelector("b").textContent = node ?? "";
  caption.querySelector("span").textContent = row ? `${row.querySelector("td").textContent}.` : "";
  Object.assign(caption.querySelector(".to-head"), { hidden: !row, href: row?.querySelector("a").hash ?? "#" });
}
