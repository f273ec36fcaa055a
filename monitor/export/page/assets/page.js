// Shows the model that the address names, and keeps a live page up to date.
// A live page fetches itself again and merges the answer into the document. A standalone page holds every panel, and
// hides all but one.
const Page = (() => {
  const REFRESH_MS = 3000;
  const HIDDEN_REFRESH_MS = 30000;
  const TYPING_MS = 300;
  const TIMEOUT_MS = 8000;
  // The user changes these attributes, so a refresh leaves them alone.
  const USER_ATTRIBUTES = ["open", "checked"];
  const live = document.documentElement.dataset.mode === "live";
  const byId = (id) => document.getElementById(id);
  const shownPanel = () => document.querySelector(".panel:not([hidden])");
  let timer, latestRequest = 0, paused = false;

  const isSameNode = (old, fresh) =>
    old.nodeName === fresh.nodeName && old.id === fresh.id && (old.id || old.className === fresh.className);

  // Makes `old` equal to `fresh` by changing only what differs, so that scrolling, focus and selection are kept.
  function morph(old, fresh) {
    // drilldown.js and filter.js own these elements.
    if (old.id === "drilldown-content" || old.matches?.("[data-scripted]")) return;
    if (!(old instanceof Element)) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (USER_ATTRIBUTES.includes(name) || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    // charts.js owns a chart's children.
    if (old.matches(".chart")) return;
    const unmatched = [...old.childNodes];
    const wanted = [...fresh.childNodes].map((node) => {
      const at = unmatched.findIndex((candidate) => isSameNode(candidate, node));
      if (at < 0) return node;
      morph(unmatched[at], node);
      return unmatched.splice(at, 1)[0];
    });
    unmatched.forEach((node) => node.remove());
    let next = old.firstChild;
    for (const node of wanted) {
      // Skip text nodes rather than move an element, since a moved element loses its focus and its scroll position.
      while (next instanceof Text && node instanceof Element && node.parentNode === old) next = next.nextSibling;
      if (node === next) next = next.nextSibling;
      else old.insertBefore(node, next);
    }
  }

  // Gives the tab's icon the colour of the status light, and draws the charts.
  function updateGraphics() {
    const colour = getComputedStyle(byId("light")).color;
    const dot = `<circle cx="1" cy="1" r=".8" fill="${colour}"/>`;
    const icon = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2">${dot}</svg>`;
    const link = document.querySelector("link[rel=icon]"), href = `data:image/svg+xml,${encodeURIComponent(icon)}`;
    if (link.href !== href) link.href = href;
    Charts.update();
  }

  // Shows a banner and greys out the page. An empty text removes the banner.
  function warn(text) {
    if (byId("offline").textContent !== text) byId("offline").textContent = text;
    byId("offline").hidden = !text;
    document.body.classList.toggle("stale", Boolean(text));
  }

  // Returns the query string to fetch. Without a chosen model, the daemon shows the one with the worst status.
  // Once the user has scrolled or moved the focus into the panel, its model stays.
  function queryString() {
    if (Filter.without(location.search)) return Filter.without(location.search);
    return scrollY > 0 || shownPanel().contains(document.activeElement) ? `?${shownPanel().dataset.model}` : Filter.worst();
  }

  // Returns the new page as a document, or null if the daemon gives none.
  async function fetchPage() {
    try {
      const reply = await Daemon.request(location.pathname + queryString(), { signal: AbortSignal.timeout(TIMEOUT_MS) });
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      return reply.ok && page.getElementById("headline") ? page : null;
    } catch {
      return null;
    }
  }

  function mergePage(page) {
    // An upgraded daemon has other scripts, which only a reload brings in.
    if (page.documentElement.dataset.assets !== document.documentElement.dataset.assets) location.reload();
    const focused = document.activeElement.id;
    if (page.title !== document.title) byId("announcer").textContent = page.querySelector("h1").textContent;
    document.title = page.title;
    for (const id of ["header", "main"]) morph(byId(id), page.getElementById(id));
    Filter.apply();
    if (focused && document.activeElement === document.body) byId(focused)?.focus({ preventScroll: true });
  }

  async function refresh() {
    clearTimeout(timer);
    const request = ++latestRequest, page = await fetchPage();
    if (request !== latestRequest) return; // A newer request has overtaken this one.
    if (page) mergePage(page);
    else document.title = "No answer · model-monitor";
    const age = `These figures are from ${byId("taken").textContent} UTC.`;
    warn(!page ? `The daemon does not answer. ${age}` : paused ? `Refreshing is paused. ${age}` : "");
    updateGraphics();
    if (page) document.dispatchEvent(new Event("refreshed"));
    if (!paused) timer = setTimeout(refresh, document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
  }

  // Says so if a saved file lacks the model or the version that the address names. The daemon does that for a live page.
  function noteUnknown(panels) {
    const asked = new URLSearchParams(location.search), model = asked.get("model"), version = asked.get("version");
    const held = panels.map((panel) => new URLSearchParams(panel.dataset.queries.split(" ")[0]));
    const versions = held.filter((query) => query.get("model") === model).map((query) => query.get("version"));
    let text = "";
    if (model && !versions.length) text = `This file has no model "${model}", so it shows another model.`;
    else if (model && version && !versions.includes(version)) text = `This file has no version "${version}" of ${model}.`;
    for (const note of document.querySelectorAll(".unknown")) Object.assign(note, { textContent: text, hidden: !text });
  }

  function showChosen() {
    const panels = [...document.querySelectorAll(".panel")];
    const query = (Filter.without(location.search) || Filter.worst()).slice(1);
    const chosen = panels.find((panel) => panel.dataset.queries.split(" ").includes(query)) ?? panels[0];
    for (const panel of panels) panel.hidden = panel !== chosen;
    noteUnknown(panels);
    showIncident(new URLSearchParams(location.search).get("incident"));
    updateGraphics();
  }

  // Opens the incident that the address of a saved file names.
  function showIncident(id) {
    const card = [...document.querySelectorAll(".incident")].find((each) => each.dataset.incident === id);
    const text = id && !card ? `This file has no incident "${id}".` : "";
    Object.assign(byId("no-incident"), { textContent: text, hidden: !text });
    card?.closest("details")?.setAttribute("open", "");
    card?.focus();
  }

  const show = live ? refresh : showChosen;

  // Shows another address, and moves the focus to the section that `hash` names.
  async function go(wanted, hash) {
    const search = Filter.keptIn(wanted);
    try {
      history.pushState(null, "", search || location.pathname);
    } catch {
      // Some browsers forbid pushState on a local file. Loading the new address has the same effect.
      return location.assign(search + hash);
    }
    await show();
    if (hash) {
      const section = byId(hash.slice(1));
      (hash === "#model" ? shownPanel().querySelector("h2") : section)?.focus({ preventScroll: true });
      section?.scrollIntoView();
    } else if (document.activeElement === document.body) {
      byId("drilldown")?.focus({ preventScroll: true });
    }
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-show]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.search, link.hash);
  });
  addEventListener("popstate", show);
  // The panel follows the filter once the typing pauses.
  document.addEventListener("filtered", () => {
    if (Filter.without(location.search) || paused) return;
    clearTimeout(timer);
    timer = setTimeout(show, TYPING_MS);
  });

  if (live) {
    document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
    byId("pause").addEventListener("click", () => {
      paused = !paused;
      byId("pause").setAttribute("aria-pressed", paused);
      byId("pause").textContent = paused ? "Resume refreshing" : "Pause refreshing";
      refresh();
    });
    timer = setTimeout(refresh, Filter.worst() ? 0 : REFRESH_MS);
    updateGraphics();
  } else {
    showChosen();
  }
  return { go, refresh };
})();
