// Keeps each .chart element drawn from the JSON in its data-figure attribute, and handles its tooltips, zoom and clicks.
// page.js calls Charts.update() after each change of the document. A click on a bar sends a "barclick" event.
const Charts = (() => {
  const MIN_DRAG = 8; // pixels
  const MIN_ZOOM_MS = 4000, MAX_ZOOM = 500;
  const DOUBLE_CLICK_MS = 300;
  const charts = new Map();
  const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

  class Chart {
    zoom = null; // the range of time that the user has zoomed in on
    shown = null; // the tooltip that is open

    constructor(node) {
      this.node = node;
      this.popup = create("div", { className: "tooltip", hidden: true });
      // The keyboard has Escape for this.
      this.reset = create("button", { className: "reset", type: "button", tabIndex: -1, textContent: "Reset zoom", hidden: true });
      node.replaceChildren(Plot.element("svg", {}), this.reset, this.popup);
      const handlers = {
        pointerdown: this.press, pointermove: this.move, pointerup: this.release, pointercancel: this.cancel,
        pointerleave: this.hide, blur: this.hide, focus: this.focus, keydown: this.key, click: this.click, dblclick: this.zoomOut,
      };
      for (const [name, handler] of Object.entries(handlers)) node.addEventListener(name, (event) => this.frame && handler.call(this, event));
    }

    // Draws the chart if it is visible, and its data or its width has changed. A refresh keeps the zoom and the tooltip.
    update() {
      const { clientWidth: width, dataset } = this.node, span = new URLSearchParams(location.search).get("span");
      if (!width || (width === this.frame?.width && dataset.figure === this.json)) return;
      if (span !== this.span) this.zoom = null;
      Object.assign(this, { span, json: dataset.figure, figure: JSON.parse(dataset.figure) });
      this.draw();
    }

    draw() {
      const { node, figure, shown } = this, { fontSize, fontFamily } = getComputedStyle(node);
      if (this.zoom && (this.zoom[1] <= figure.x.range[0] || this.zoom[0] >= figure.x.range[1])) this.zoom = null;
      const zoomed = { ...figure, x: { ...figure.x, range: this.range } };
      const { svg, frame, canvas } = Plot.draw(zoomed, node.clientWidth, node.clientHeight, `${fontSize} ${fontFamily}`);
      node.firstChild.replaceWith(svg);
      Object.assign(this, { frame, canvas });
      this.reset.hidden = !this.zoom;
      // The newest step grows, which changes its title but not its start.
      const startsAlike = ({ x, size }) => figure.x.kind === "time" && Math.abs(x - size / 2 - (shown.x - shown.size / 2)) < 2;
      this.show(shown && (this.tooltips.find(({ title }) => title === shown.title) ?? this.tooltips.find(startsAlike)));
    }

    get range() {
      return this.zoom ?? this.figure.x.range;
    }

    // The tooltips whose column or point is in view.
    get tooltips() {
      const [low, high] = this.range;
      return this.figure.tooltips.filter(({ x, size }) => x === undefined || (x + size / 2 > low && x - size / 2 < high));
    }

    linkOf(tooltip) {
      return this.node.closest("[data-base]") ? tooltip?.link : undefined;
    }

    pointer(event) {
      const { left, top } = this.node.getBoundingClientRect();
      return { x: event.clientX - left, y: event.clientY - top };
    }

    // Returns the tooltip nearest to the pointer, and whether the pointer is inside its column or row.
    nearest(event) {
      const pointer = this.pointer(event), { frame } = this;
      const offset = (tooltip, axis) => (axis in tooltip ? frame[axis](tooltip[axis]) - pointer[axis] : 0);
      const distance = (tooltip) => Math.hypot(offset(tooltip, "x"), offset(tooltip, "y"));
      const [tooltip] = this.tooltips.sort((one, other) => distance(one) - distance(other));
      const axis = tooltip && "x" in tooltip ? "x" : "y";
      return { tooltip, isInside: tooltip && Math.abs(frame[axis].invert(pointer[axis]) - tooltip[axis]) <= tooltip.size / 2 };
    }

    // Opens a tooltip and highlights what it is about. With no tooltip, closes the open one.
    show(tooltip) {
      this.shown = tooltip;
      this.cursor?.remove();
      this.popup.hidden = !tooltip;
      if (!tooltip) return;
      const { x, y, left, right, top, bottom } = this.frame;
      const ends = (scale, at) => [scale(at - tooltip.size / 2), scale(at + tooltip.size / 2)];
      const [x0, x1] = "x" in tooltip ? ends(x, tooltip.x) : [left, right], [y0, y1] = "y" in tooltip ? ends(y, tooltip.y) : [top, bottom];
      this.cursor = tooltip.size
        ? Plot.element("path", { class: "cursor", d: Plot.rectangle(x0, x1, y0, y1) })
        : Plot.element("circle", { class: "cursor", cx: x0, cy: y0, r: 5 });
      this.canvas.append(this.cursor);
      this.popup.replaceChildren(create("b", { textContent: tooltip.title }), ...tooltip.rows.map(([colour, text]) => {
        const row = create("p"), key = create("i");
        key.style.color = `var(${colour})`;
        row.append(key, text);
        return row;
      }));
      this.place(clamp((x0 + x1) / 2, left, right), Math.min(y0, y1), Math.max(y0, y1));
    }

    // Puts the tooltip above what it is about, so that it covers none of it. With no room there, it goes below.
    place(middle, top, bottom) {
      const { popup } = this, chart = this.node.getBoundingClientRect(), GAP = 8;
      const maxLeft = document.documentElement.clientWidth - chart.left - popup.offsetWidth - GAP;
      const above = top - popup.offsetHeight - GAP;
      popup.style.left = `${clamp(middle - popup.offsetWidth / 2, GAP - chart.left, maxLeft)}px`;
      popup.style.top = `${chart.top + above < 0 ? bottom + GAP : above}px`;
    }

    hide() {
      this.show(null);
    }

    // Shows `length` of time about `middle`, as far as the chart's whole range allows.
    zoomTo(middle, length) {
      const [first, last] = this.figure.x.range, whole = last - first;
      const half = Math.max(length, MIN_ZOOM_MS, whole / MAX_ZOOM) / 2, centre = clamp(middle, first + half, last - half);
      this.zoom = 2 * half < whole ? [centre - half, centre + half] : null;
      this.draw();
    }

    zoomOut() {
      clearTimeout(this.pendingClick);
      this.zoom = null;
      this.draw();
    }

    // On a touch screen, dragging scrolls the page and does not zoom.
    press(event) {
      this.hasDragged = false;
      if (this.figure.x.kind !== "time" || event.pointerType === "touch" || event.button || event.target === this.reset) return;
      this.dragStart = clamp(this.pointer(event).x, this.frame.left, this.frame.right);
      this.node.setPointerCapture(event.pointerId);
    }

    // Returns the two ends of the drag in pixels, or null if there is none or it is too short to be meant.
    dragged(event) {
      const end = clamp(this.pointer(event).x, this.frame.left, this.frame.right);
      return Math.abs(end - this.dragStart) >= MIN_DRAG ? [this.dragStart, end] : null;
    }

    move(event) {
      const ends = this.dragged(event), { tooltip, isInside } = ends ? {} : this.nearest(event);
      if (tooltip !== this.shown) this.show(tooltip);
      this.node.style.cursor = isInside && this.linkOf(tooltip) ? "pointer" : "";
      this.selection?.remove();
      if (!ends) return;
      this.selection = Plot.element("path", { class: "selection", d: Plot.rectangle(...ends, this.frame.top, this.frame.bottom) });
      this.canvas.append(this.selection);
    }

    release(event) {
      const ends = this.dragged(event)?.map(this.frame.x.invert);
      this.cancel();
      this.hasDragged = Boolean(ends);
      if (ends) this.zoomTo((ends[0] + ends[1]) / 2, Math.abs(ends[1] - ends[0]));
    }

    cancel() {
      this.dragStart = undefined;
      this.selection?.remove();
    }

    click(event) {
      if (event.target === this.reset) return this.zoomOut();
      if (this.hasDragged || event.detail > 1) return;
      const { tooltip, isInside } = this.nearest(event);
      this.show(tooltip);
      // In a zoomed chart, this may be the first half of the double-click that zooms out.
      if (isInside) this.pendingClick = setTimeout(() => this.follow(tooltip), this.zoom ? DOUBLE_CLICK_MS : 0);
    }

    follow(tooltip) {
      const detail = this.linkOf(tooltip);
      if (detail) this.node.dispatchEvent(new CustomEvent("barclick", { detail, bubbles: true }));
    }

    // A chart over time starts at its latest values.
    focus() {
      if (this.node.matches(":focus-visible") && !this.shown) this.read(this.tooltips.at(this.figure.x.kind === "time" ? -1 : 0));
    }

    // Opens a tooltip, and has a screen reader say it. A zoomed chart moves along to keep the tooltip in view.
    read(tooltip) {
      if (!tooltip) return;
      if (!this.tooltips.includes(tooltip)) this.zoomTo(tooltip.x, this.range[1] - this.range[0]);
      this.show(tooltip);
      document.getElementById("announcer").textContent = [tooltip.title, ...tooltip.rows.map(([, text]) => text)].join(". ");
    }

    key(event) {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const all = this.figure.tooltips, at = all.indexOf(this.shown), [low, high] = this.range;
      const zoomBy = (factor) => () => this.zoomTo(this.shown?.x ?? (low + high) / 2, factor * (high - low));
      const [previous, next] = this.figure.y.kind === "names" ? ["ArrowUp", "ArrowDown"] : ["ArrowLeft", "ArrowRight"];
      const action = {
        [previous]: () => this.read(at < 0 ? this.tooltips.at(-1) : all[at - 1]),
        [next]: () => this.read(at < 0 ? this.tooltips[0] : all[at + 1]),
        Home: () => this.read(all[0]),
        End: () => this.read(all.at(-1)),
        Enter: () => this.follow(this.shown),
        Escape: () => (this.zoom ? this.zoomOut() : this.hide()),
        ...(this.figure.x.kind === "time" && { "+": zoomBy(0.5), "=": zoomBy(0.5), "-": zoomBy(2) }),
      }[event.key];
      if (!action) return;
      event.preventDefault();
      action();
    }
  }

  // A hidden chart has no width, so the observer also reports when a chart is first shown.
  const observer = new ResizeObserver((entries) => entries.forEach(({ target }) => charts.get(target)?.update()));

  // Forgets the charts that have left the document, and draws the new and the changed ones.
  function update() {
    for (const node of charts.keys()) {
      if (node.isConnected) continue;
      charts.delete(node);
      observer.unobserve(node);
    }
    for (const node of document.querySelectorAll(".chart")) {
      if (charts.has(node)) {
        charts.get(node).update();
      } else {
        charts.set(node, new Chart(node));
        observer.observe(node);
      }
    }
  }

  return { update };
})();
