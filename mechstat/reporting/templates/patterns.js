const MARKS = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 1];
const ZERO_LEVEL = 127;

// Colours follow the square root, since attention over a long context lies near zero.
function heatmap(weights, largest) {
  return {
    type: "heatmap",
    z: weights.map((row) => row.map(Math.sqrt)),
    zmin: 0,
    zmax: Math.max(0.1, Math.sqrt(largest)),
    customdata: weights,
    hovertemplate: "%{y} attends to %{x}: %{customdata:.3f}<extra></extra>",
    colorscale: LOOK.scale,
    colorbar: { thickness: 10, tickvals: MARKS.map(Math.sqrt), ticktext: MARKS, title: { text: "attention", side: "right" } },
  };
}

// For weights that are not probabilities, such as linear attention's. Zero is the middle colour.
function signedHeatmap(weights, scale) {
  return {
    type: "heatmap",
    z: weights,
    zmin: -(scale || 1),
    zmax: scale || 1,
    hovertemplate: "%{y} weighs %{x} by %{z:.3g}<extra></extra>",
    colorscale: LOOK.signed,
    colorbar: { thickness: 10, title: { text: "weight", side: "right" } },
  };
}

const largestIn = (weights) => Math.max(...weights.map((row) => Math.max(...row.map(Math.abs))));

function drawPattern(section) {
  const { shape, levels, scales, labels } = read(section.querySelector("script"));
  const [, layers, heads, rows, columns] = shape;
  const [episode, layer, head] = [...section.querySelectorAll("select")].map((select) => select.selectedIndex);
  const bytes = atob(levels);
  const start = ((episode * layers + layer) * heads + head) * rows * columns;
  const scale = scales?.[episode][layer][head];
  const weightOf = (level) => (scales ? scale * (level / ZERO_LEVEL - 1) : (level / 255) ** 2);
  const written = (weight) => Number(scales ? weight.toPrecision(4) : weight.toFixed(5));
  const weights = Array.from({ length: rows }, (_, row) =>
    Array.from({ length: columns }, (_, column) => weightOf(bytes.charCodeAt(start + row * columns + column))));
  const points = weights.flatMap((row, index) => row.map((value, source) => [columns - rows + index, source, written(value)]));
  offerCsv(section.querySelector(".csv"), `attention-${episode}-L${layer}H${head}`, ["dest", "source", "attention"], points);

  section.querySelector(".shown").textContent = `L${layer}H${head}, on episode ${episode}.`;
  const plot = section.querySelector(".pattern");
  const nticks = Math.floor(plot.clientWidth / 22);
  const axis = (text) => ({ title: { text }, type: "category", showgrid: false, nticks, tickfont: { size: 10 } });
  const colours = scales ? signedHeatmap(weights, scale) : heatmap(weights, largestIn(weights));
  const trace = { ...colours, x: labels[episode], y: labels[episode].slice(-rows) };
  return draw(plot, [trace], {
    uirevision: "keeps the zoom from head to head",
    margin: { t: 26 },
    xaxis: { ...axis("attended to"), tickangle: -90 },
    yaxis: { ...axis("attending"), autorange: "reversed" },
  });
}

const panelTitle = (text, x, y = 1) =>
  ({ text: plain(text), x, y, xref: "paper", yref: "paper", xanchor: "center", yanchor: "bottom", showarrow: false });
const labelledAxis = (text, pixels) =>
  ({ title: { text }, type: "category", showgrid: false, nticks: Math.max(3, Math.floor(pixels / 10)), tickfont: { size: 9 } });

// A real pattern beside an account of it. Signed weights can trade their scale with the values, so each has its own.
function drawPair(plot, { dests, sources, real, account, signed }, realName, accountName) {
  const x = sources.map(plain);
  const width = (plot.clientWidth || PAPER.width) - 120;
  if (dests.length === 1 && !signed) {
    const bars = (name, [y]) => ({ type: "bar", name, x, y, hovertemplate: "%{x}: %{y:.3f}" });
    const axes = { xaxis: { ...labelledAxis("attended to", width), tickangle: -90 }, yaxis: { title: { text: `attention from ${plain(dests[0])}` } } };
    return draw(plot, [bars(realName, real), bars(accountName, account)], { margin: { t: 26 }, ...axes });
  }
  const largest = largestIn([...real, ...account]);
  const panel = (weights) => ({ ...(signed ? signedHeatmap(weights, largestIn(weights)) : heatmap(weights, largest)), x, y: dests.map(plain) });
  const xaxis = { ...labelledAxis("attended to", width / 2), tickangle: -90 };
  const ending = signed ? " (own scale)" : "";
  return draw(plot, [{ ...panel(real), showscale: false }, { ...panel(account), xaxis: "x2", showscale: !signed }], {
    margin: { t: 26 },
    annotations: [panelTitle(realName + ending, 0.24), panelTitle(accountName + ending, 0.76)],
    xaxis: { ...xaxis, domain: [0, 0.48] },
    xaxis2: { ...xaxis, domain: [0.52, 1], anchor: "y", matches: "x" },
    yaxis: { ...labelledAxis("attending", 250), autorange: "reversed" },
  });
}

// One line's variables, each in a panel: a number as points, and a vector as a heatmap. Rivals share a scale.
function drawValues(plot, { axis, places, series, are_rivals: areRivals }) {
  const x = places.map(plain);
  const xaxis = { ...labelledAxis(plain(axis), (plot.clientWidth || PAPER.width) - 100), tickangle: -90 };
  const points = (name, [y]) => ({ type: "scatter", mode: "markers", name: plain(name), x, y, hovertemplate: "%{x}: %{y:.3g}" });
  if (areRivals && series[0][1].length === 1) {
    const [own, other] = series.map((each) => points(...each));
    return draw(plot, [own, { ...other, marker: { symbol: "circle-open", size: 10 } }], { margin: { t: 26 }, xaxis });
  }
  const layout = { margin: { t: 26 }, showlegend: false, annotations: [], xaxis: { ...xaxis, anchor: `y${series.length > 1 ? series.length : ""}` } };
  const traces = series.map(([name, grid], index) => {
    const suffix = index ? index + 1 : "";
    const step = 1.1 / series.length;
    const domain = [Math.max(0, 1.1 - (index + 1) * step), 1 - index * step];
    const isVector = grid.length > 1;
    layout[`yaxis${suffix}`] = { domain, showgrid: !isVector, nticks: 4, ...(isVector && { title: { text: "coordinate" }, tickformat: "d", dtick: Math.ceil(grid.length / 4) }) };
    layout.annotations.push(panelTitle(name, 0.5, domain[1]));
    if (!isVector) return { ...points(name, grid), yaxis: `y${suffix}` };
    const scale = largestIn(areRivals ? series.flatMap(([, each]) => each) : grid);
    const colorbar = { thickness: 10, nticks: 3, len: domain[1] - domain[0], y: domain[1], yanchor: "top", ypad: 0 };
    return { ...signedHeatmap(grid, scale), x, colorbar, hovertemplate: "%{x}, coordinate %{y}: %{z:.3g}<extra></extra>", yaxis: `y${suffix}` };
  });
  return draw(plot, traces, layout);
}
