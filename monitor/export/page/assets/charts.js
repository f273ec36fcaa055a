// Draws each .chart from its data-figure, once it is near the screen, and again when it or the theme changes.
const Charts = (() => {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const byFinger = matchMedia("(pointer: coarse)").matches;
  const known = new Map();

  function coloured(json) {
    const style = getComputedStyle(document.documentElement);
    const look = (name) => style.getPropertyValue(name).trim();
    return JSON.parse(json, (key, value) =>
      key.endsWith("color") ? (Array.isArray(value) ? value.map(look) : look(value)) : value);
  }

  function themed(layout, chart) {
    const axis = { gridcolor: "--rule", zeroline: false, ticklabelstandoff: 3, automargin: true, fixedrange: true };
    const { axis: shared, ...rest } = coloured(JSON.stringify({
      font: { size: 11, color: "--muted", family: getComputedStyle(document.body).fontFamily },
      hoverlabel: { bgcolor: "--card", bordercolor: "--faint", font: { color: "--text" } },
      paper_bgcolor: "--card",
      plot_bgcolor: "--card",
      axis,
    }));
    const merged = (own) => ({ ...shared, ...own, title: { standoff: 6, font: { size: 11 }, ...own.title } });
    return {
      ...rest,
      ...layout,
      xaxis: { ...merged(layout.xaxis), ...(byFinger && { fixedrange: true }) },
      yaxis: merged(layout.yaxis),
      width: chart.clientWidth,
      height: chart.clientHeight,
      margin: { l: 42, r: 8, t: 8, b: 24 },
      showlegend: false,
      dragmode: byFinger ? false : "zoom",
      uirevision: location.search.includes("span=all") ? "all" : "recent",
    };
  }

  function draw(chart) {
    const state = known.get(chart);
    const wanted = [chart.dataset.figure, chart.clientWidth, dark.matches].join();
    if (!chart.clientWidth || state.drawn === wanted) return;
    state.drawn = wanted;
    // Plotly gets an element of its own, whose attributes no refresh touches.
    const plot = chart.firstElementChild ?? chart.appendChild(document.createElement("div"));
    const { data, layout } = coloured(chart.dataset.figure);
    Plotly.react(plot, data, themed(layout, chart), { displayModeBar: false, doubleClick: "reset" });
  }

  function drawNear() {
    for (const [chart, state] of known) if (state.near) draw(chart);
  }

  const nearness = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) if (known.has(target)) known.get(target).near = isIntersecting;
    drawNear();
  }, { rootMargin: "400px" });

  function update() {
    for (const chart of known.keys()) {
      if (chart.isConnected) continue;
      known.delete(chart);
      nearness.unobserve(chart);
      if (chart.firstElementChild) Plotly.purge(chart.firstElementChild);
    }
    for (const chart of document.querySelectorAll(".chart")) {
      if (known.has(chart)) continue;
      known.set(chart, {});
      nearness.observe(chart);
    }
    drawNear();
  }

  dark.addEventListener("change", drawNear);
  addEventListener("resize", drawNear);
  addEventListener("beforeprint", () => [...known.keys()].forEach(draw));
  return { update };
})();
