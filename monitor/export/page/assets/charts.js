// Draws each .chart element with Plotly, from the JSON in its data-figure attribute. A chart is drawn once it is near the
// screen, and again when its data, its width or the theme changes. page.js calls Charts.update() after each change.
const Charts = (() => {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const isTouch = matchMedia("(pointer: coarse)").matches;
  const states = new Map();

  // Parses JSON, and replaces each colour, which is the name of a CSS variable, with its value in the current theme.
  function parseWithColours(json) {
    const style = getComputedStyle(document.documentElement);
    const resolve = (name) => style.getPropertyValue(name).trim();
    return JSON.parse(json, (key, value) =>
      key.endsWith("color") ? (Array.isArray(value) ? value.map(resolve) : resolve(value)) : value);
  }

  // Adds the page's style to a chart's layout. Zooming is off on a touch screen, where dragging should scroll.
  function themed(layout, chart) {
    const axis = { gridcolor: "--rule", zeroline: false, ticklabelstandoff: 3, automargin: true, fixedrange: true };
    const { axis: shared, ...rest } = parseWithColours(JSON.stringify({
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
      xaxis: { ...merged(layout.xaxis), ...(isTouch && { fixedrange: true }) },
      yaxis: merged(layout.yaxis),
      width: chart.clientWidth,
      height: chart.clientHeight,
      margin: { l: 42, r: 8, t: 8, b: 24 },
      showlegend: false,
      dragmode: isTouch ? false : "zoom",
      // Plotly keeps the user's zoom for as long as this value stays the same.
      uirevision: location.search.includes("span=all") ? "all" : "recent",
    };
  }

  function draw(chart) {
    const state = states.get(chart);
    const wanted = [chart.dataset.figure, chart.clientWidth, dark.matches].join();
    if (!chart.clientWidth || state.drawn === wanted) return;
    state.drawn = wanted;
    // Plotly draws into a child element, because a refresh resets the attributes of the chart itself.
    const plot = chart.firstElementChild ?? chart.appendChild(document.createElement("div"));
    const { data, layout } = parseWithColours(chart.dataset.figure);
    Plotly.react(plot, data, themed(layout, chart), { displayModeBar: false, doubleClick: "reset" });
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", ({ points }) => {
      const detail = data.find((trace) => trace.customdata)?.customdata[points[0].pointIndex];
      if (detail) chart.dispatchEvent(new CustomEvent("barclick", { detail, bubbles: true }));
    });
  }

  function drawNear() {
    for (const [chart, state] of states) if (state.near) draw(chart);
  }

  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) if (states.has(target)) states.get(target).near = isIntersecting;
    drawNear();
  }, { rootMargin: "400px" });

  // Forgets the charts that have left the document, and starts to observe the new ones.
  function update() {
    for (const chart of states.keys()) {
      if (chart.isConnected) continue;
      states.delete(chart);
      observer.unobserve(chart);
      if (chart.firstElementChild) Plotly.purge(chart.firstElementChild);
    }
    for (const chart of document.querySelectorAll(".chart")) {
      if (states.has(chart)) continue;
      states.set(chart, {});
      observer.observe(chart);
    }
    drawNear();
  }

  dark.addEventListener("change", drawNear);
  addEventListener("resize", drawNear);
  addEventListener("beforeprint", () => [...states.keys()].forEach(draw));
  return { update };
})();
