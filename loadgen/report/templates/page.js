const source = document.getElementById("figures").textContent;

async function draw() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue("--" + name).trim();
  const figures = JSON.parse(source, (key, value) =>
    key.endsWith("color") && typeof value === "string" && value[0] === "@" ? colour(value.slice(1)) : value);
  const axis = { gridcolor: colour("grid"), zerolinecolor: colour("grid"), linecolor: colour("grid") };
  const timelines = [...document.querySelectorAll(".stack .chart")];
  for (const element of document.querySelectorAll(".chart")) {
    const { data, layout } = figures[element.id];
    const timeline = timelines.includes(element);
    const full = {
      height: timeline ? 170 : 270,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: colour("ink"), family: "system-ui, sans-serif", size: 12 },
      hoverlabel: { bgcolor: colour("card"), font: { color: colour("ink") } },
      hovermode: "x unified",
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      ...layout,
      margin: { l: 52, r: 10, t: 26, b: 40, ...layout.margin },
      xaxis: { ...axis, fixedrange: !timeline, ...layout.xaxis },
      yaxis: { ...axis, rangemode: "tozero", fixedrange: true, ...layout.yaxis },
    };
    await Plotly.newPlot(element, data, full, { displayModeBar: false, responsive: true });
    if (timeline) element.on("plotly_relayout", () => follow(element, timelines));
  }
  document.body.dataset.drawn = "true";
}

// Zooming one timeline zooms them all, so that they stay aligned.
function follow(leader, timelines) {
  const range = leader.layout.xaxis.range;
  for (const other of timelines) {
    if (other.layout && String(other.layout.xaxis.range) !== String(range)) {
      Plotly.update(other, {}, { "xaxis.range": [...range] });
    }
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
