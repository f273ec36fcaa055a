// Draws one chart as SVG, from the JSON that marks.py builds. Text is only ever set as text, never as markup.
const Plot = (() => {
  const LINE = 14, PADDING = 6; // in pixels: the height of a line of text, and the space beside a label
  const Y_TICK_GAP = 22, X_TICK_GAP = 36, TIME_TICK_GAP = 64;
  const MAX_NAME_SHARE = 0.45; // of the chart's width
  const ruler = document.createElement("canvas").getContext("2d");
  const widthOf = (text) => ruler.measureText(text).width;

  function element(tag, attributes, ...children) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  }

  // Returns the function that maps an axis's range to the pixels from `start` to `end`. Its `invert` maps back.
  function scale([low, high], start, end) {
    const toPixel = (value) => Math.round(10 * (start + ((value - low) / (high - low)) * (end - start))) / 10;
    return Object.assign(toPixel, { invert: (pixel) => low + ((pixel - start) / (end - start)) * (high - low) });
  }

  function shortened(text, pixels) {
    if (widthOf(text) <= pixels) return text;
    const kept = [...text].slice(0, 100);
    while (kept.length > 1 && widthOf(`${kept.join("")}…`) > pixels) kept.pop();
    return `${kept.join("")}…`;
  }

  const rectangle = (x0, x1, y0, y1) => `M${x0},${y0}H${x1}V${y1}H${x0}Z`;
  const circle = (x, y) => `M${x - 3},${y}a3,3 0 1 0 6,0a3,3 0 1 0 -6,0Z`;
  const diamond = (x, y) => `M${x - 5},${y}l5,5l5,-5l-5,-5Z`;
  const symbols = (shape) => (mark, { x, y }) => mark.y.map((value, at) => shape(x(mark.x[at]), y(value))).join("");
  // A null lifts the pen, so that a gap in the data is a gap in the line.
  const joined = (mark, { x, y }) => mark.y
    .map((value, at) => (value === null ? "" : `${at && mark.y[at - 1] !== null ? "L" : "M"}${x(mark.x[at])},${y(value)}`))
    .join("");

  // For each type of mark, the function that returns its SVG path.
  const PATHS = {
    line: joined,
    area: joined,
    dot: symbols(circle),
    ring: symbols(circle),
    diamond: symbols(diamond),
    bars: ({ boxes }, { x, y }) => boxes.map(([x0, x1, y0, y1]) => rectangle(x(x0), x(x1), y(y0), y(y1))).join(""),
    shade: (mark, { x, top, bottom }) => rectangle(x(mark.x[0]), x(mark.x[1]), top, bottom),
    rule: ({ on, at }, { x, y, left, right, top, bottom }) =>
      (on === "x" ? `M${x(at)},${top}V${bottom}` : `M${left},${y(at)}H${right}`),
  };

  function drawMark(mark, frame) {
    const d = PATHS[mark.type](mark, frame);
    if (!d) return [];
    const path = element("path", { d, class: `${mark.type} ${mark.dash ?? ""}`, "stroke-width": mark.width ?? 1 });
    path.style.color = `var(${mark.colour})`;
    return path;
  }

  // Returns the x axis's ticks, spread out until their labels do not touch.
  function fittingTicks(axis, pixels, isTime) {
    for (let gap = isTime ? TIME_TICK_GAP : X_TICK_GAP; ; gap *= 1.5) {
      const ticks = Ticks.of(axis, pixels, gap);
      if (ticks.length < 2) return ticks;
      const apart = (pixels * (ticks[1].at - ticks[0].at)) / (axis.range[1] - axis.range[0]);
      if (gap >= pixels || ticks.every(({ label }) => widthOf(label) + 2 * PADDING <= apart)) return ticks;
    }
  }

  // Lays out the axes. The margins are as large as their labels need.
  function layOut(figure, width, height) {
    const isTime = ["time", "day"].includes(figure.x.kind);
    const top = PADDING, bottom = height - PADDING - LINE * (isTime || figure.x.title ? 2 : 1);
    const yTicks = Ticks.of(figure.y, bottom - top, Y_TICK_GAP)
      .map((tick) => ({ ...tick, label: shortened(tick.label, MAX_NAME_SHARE * width) }));
    const labels = Math.max(28, ...yTicks.map(({ label }) => widthOf(label)));
    const left = Math.ceil(labels) + PADDING + (figure.y.title ? LINE : 1), right = width - PADDING;
    const x = scale(figure.x.range, left, right), y = scale(figure.y.range, bottom, top);
    return { x, y, left, right, top, bottom, width, height, yTicks, xTicks: fittingTicks(figure.x, right - left, isTime) };
  }

  function drawAxes(figure, frame) {
    const { x, y, left, right, top, bottom, width, xTicks, yTicks } = frame;
    // A label under the axis moves inwards if it would be cut off at the chart's edge.
    function below(text, middle, line, name) {
      const half = widthOf(text) / 2, inside = Math.max(half, Math.min(middle, width - half));
      return element("text", { class: name, x: inside, y: bottom + line * LINE + 1, "text-anchor": "middle" }, text);
    }
    const grid = xTicks.map(({ at }) => PATHS.rule({ on: "x", at }, frame));
    if (figure.y.kind !== "names") grid.push(...yTicks.map(({ at }) => PATHS.rule({ on: "y", at }, frame)));
    const nodes = [element("path", { class: "grid", d: grid.join("") })];
    for (const { at, label, context } of xTicks) {
      nodes.push(below(label, x(at), 1, "x-tick"));
      if (context) nodes.push(below(context, x(at), 2, "x-context"));
    }
    for (const { at, label } of yTicks) {
      nodes.push(element("text", { class: "y-tick", x: left - PADDING, y: y(at), dy: ".35em", "text-anchor": "end" }, label));
    }
    if (figure.x.title) nodes.push(below(figure.x.title, (left + right) / 2, 2, "x-title"));
    if (figure.y.title) {
      const transform = `translate(${LINE - 3},${(top + bottom) / 2}) rotate(-90)`;
      nodes.push(element("text", { transform, "text-anchor": "middle" }, figure.y.title));
    }
    return nodes;
  }

  // Returns the chart's `svg`, the `frame` with its scales and edges in pixels, and the `canvas` that holds its marks.
  function draw(figure, width, height, font) {
    ruler.font = font;
    const frame = layOut(figure, width, height);
    // An inner <svg> cuts off the marks at the axes.
    const box = { x: frame.left, y: frame.top, width: Math.max(frame.right - frame.left, 1), height: frame.bottom - frame.top };
    const marks = figure.marks.flatMap((mark) => drawMark(mark, frame));
    const canvas = element("svg", { class: "marks", ...box, viewBox: Object.values(box).join(" ") }, ...marks);
    const svg = element("svg", { viewBox: `0 0 ${width} ${height}` }, ...drawAxes(figure, frame), canvas);
    return { svg, frame, canvas };
  }

  return { draw, element, rectangle };
})();
