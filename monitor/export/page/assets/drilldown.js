// Loads the drill-down of a live page, and turns its forms and the clicks on bars into addresses.
// Reading rows is expensive, so it is done only when the address or the token changes, or when the user asks.
(() => {
  const section = () => document.getElementById("drilldown");
  let loaded = null, running = null;

  async function load(isForced) {
    const source = section()?.dataset.source, wanted = source && `${source} ${Daemon.hasToken()}`;
    if (wanted === loaded && !isForced) return;
    loaded = wanted;
    running?.abort();
    if (!source) return;
    const { signal } = (running = new AbortController()), target = section().querySelector("[data-content]");
    target.setAttribute("aria-busy", "true");
    let nodes;
    try {
      const text = await (await Daemon.read(source, { signal })).text();
      nodes = [...new DOMParser().parseFromString(text, "text/html").body.childNodes];
    } catch (failure) {
      const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
      nodes = [create("p", { className: "problem", textContent: `${failure.message} ` })];
      nodes[0].append(create("button", { id: "drilldown-update", type: "button", textContent: "Try again" }));
    }
    if (signal.aborted) return;
    const focused = target.contains(document.activeElement) ? document.activeElement : null;
    const opened = [...target.querySelectorAll("details[open]")].map((details) => details.id);
    target.replaceChildren(...nodes);
    target.removeAttribute("aria-busy");
    for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
    if (focused) (document.getElementById(focused.id) ?? section()).focus({ preventScroll: true });
    Charts.update();
  }

  // Goes to the address `base` with some parameters changed. Filters are added to those that it has.
  function narrow(base, changes) {
    const query = new URLSearchParams(base);
    for (const [name, value] of changes) {
      if (name === "where") query.getAll(name).includes(value) || query.append(name, value);
      else if (value) query.set(name, value);
      else query.delete(name);
    }
    return `?${query}`;
  }

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!("base" in form.dataset)) return;
    event.preventDefault();
    const fields = new FormData(form);
    const inUtc = ([name, value]) => [name, value && form.elements[name].type === "datetime-local" ? `${value}Z` : value];
    const where = ["field", "operator", "value"].map((name) => fields.get(name)).join("");
    Page.go(narrow(form.dataset.base, fields.has("operator") ? [["where", where]] : [...fields].map(inUtc)));
  });

  document.addEventListener("barclick", ({ target, detail }) => {
    const base = target.closest("[data-base]")?.dataset.base;
    if (base !== undefined) Page.go(narrow(base, Object.entries(detail)), "#drilldown");
  });
  document.addEventListener("click", (event) => event.target.id === "drilldown-update" && load(true));
  document.addEventListener("refreshed", () => load(false));
  load(false);
})();
