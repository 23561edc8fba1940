// Draws each element of class "chart" from the figure that has its id.
const source = document.getElementById("figures").textContent;
const charts = [...document.querySelectorAll(".chart")];
const drawn = new Set();
// Charts whose layouts name the same zoomGroup share an x axis. This holds each group's zoomed range.
const zooms = new Map();

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue("--" + name).trim();

// A chart in a folded section has no width yet, so it is drawn when the section opens.
async function drawVisibleCharts() {
  const figures = JSON.parse(source, (key, value) =>
    key.endsWith("color") && typeof value === "string" && value[0] === "@" ? colour(value.slice(1)) : value);
  for (const chart of charts) {
    if (drawn.has(chart) || chart.closest("details:not([open])")) continue;
    drawn.add(chart);
    const { data, layout } = figures[chart.id];
    await Plotly.newPlot(chart, data, themed(layout), { displayModeBar: false, responsive: true });
    const group = layout.meta?.zoomGroup;
    if (!group) continue;
    applyZoom(chart);
    chart.on("plotly_relayout", () => {
      zooms.set(group, [...chart.layout.xaxis.range]);
      drawn.forEach(applyZoom);
    });
  }
  document.body.dataset.drawn = "true";
}

function themed(layout) {
  const axis = { gridcolor: colour("grid"), zerolinecolor: colour("grid"), linecolor: colour("grid") };
  return {
    height: 270,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("ink"), family: "system-ui, sans-serif", size: 12 },
    hoverlabel: { bgcolor: colour("card"), font: { color: colour("ink") }, namelength: -1 },
    hovermode: "x unified",
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    ...layout,
    margin: { l: 52, r: 16, t: 26, b: 40, ...layout.margin },
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, rangemode: "tozero", fixedrange: true, ...layout.yaxis },
  };
}

function applyZoom(chart) {
  const range = zooms.get(chart.layout?.meta?.zoomGroup);
  if (range && String(range) !== String(chart.layout.xaxis.range)) {
    Plotly.update(chart, {}, { "xaxis.range": [...range] });
  }
}

for (const chart of charts) {
  // Plotly would take a swipe for a zoom, and the page could not scroll. A tap still reaches it, as a click.
  chart.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
}
document.addEventListener("toggle", drawVisibleCharts, { capture: true });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  drawn.clear();
  drawVisibleCharts();
});
drawVisibleCharts();
