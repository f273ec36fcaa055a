// Shows the chosen model, and keeps a live page up to date.
(() => {
  const REFRESH_MS = 3000;
  const HIDDEN_REFRESH_MS = 30000;
  const PATIENCE_MS = 8000;
  const READERS_OWN = ["open", "checked"];
  const live = document.documentElement.dataset.mode === "live";
  const byId = (id) => document.getElementById(id);
  const shownPane = () => document.querySelector(".pane:not([hidden])");
  let timer, asked = 0, paused = false;

  const alike = (old, fresh) =>
    old.nodeName === fresh.nodeName && old.id === fresh.id && (old.id || old.className === fresh.className);

  // Changes only what differs, so that scroll, focus, selection and what is open stay as they are.
  function morph(old, fresh) {
    if (!(old instanceof Element)) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (READERS_OWN.includes(name) || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    if (old.matches(".chart")) return;
    const spare = [...old.childNodes];
    const wanted = [...fresh.childNodes].map((node) => {
      const at = spare.findIndex((each) => alike(each, node));
      if (at < 0) return node;
      morph(spare[at], node);
      return spare.splice(at, 1)[0];
    });
    spare.forEach((node) => node.remove());
    let next = old.firstChild;
    for (const node of wanted) {
      // Text gives way, since an element that is moved loses its focus and its scroll.
      while (next instanceof Text && node instanceof Element && node.parentNode === old) next = next.nextSibling;
      if (node === next) next = next.nextSibling;
      else old.insertBefore(node, next);
    }
  }

  function settle() {
    const colour = getComputedStyle(byId("light")).color;
    const dot = `<circle cx="1" cy="1" r=".8" fill="${colour}"/>`;
    const icon = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2">${dot}</svg>`;
    const link = document.querySelector("link[rel=icon]"), href = `data:image/svg+xml,${encodeURIComponent(icon)}`;
    if (link.href !== href) link.href = href;
    Charts.update();
  }

  function warn(text) {
    if (byId("offline").textContent !== text) byId("offline").textContent = text;
    byId("offline").hidden = !text;
    document.body.classList.toggle("stale", Boolean(text));
  }

  // Until one is chosen, the page shows the model that is worst off, but it never swaps one that is being read.
  function question() {
    if (location.search) return location.search;
    return scrollY > 0 || shownPane().contains(document.activeElement) ? `?${shownPane().dataset.model}` : "";
  }

  async function answer() {
    try {
      const reply = await fetch(location.pathname + question(), { signal: AbortSignal.timeout(PATIENCE_MS) });
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      return reply.ok && page.getElementById("headline") ? page : null;
    } catch {
      return null;
    }
  }

  function adopt(page) {
    // A daemon that was upgraded has other scripts.
    if (page.documentElement.dataset.assets !== document.documentElement.dataset.assets) location.reload();
    const focused = document.activeElement.id;
    if (page.title !== document.title) byId("announcer").textContent = page.querySelector("h1").textContent;
    document.title = page.title;
    for (const id of ["header", "main"]) morph(byId(id), page.getElementById(id));
    if (focused && document.activeElement === document.body) byId(focused)?.focus({ preventScroll: true });
  }

  async function refresh() {
    clearTimeout(timer);
    const mine = ++asked, page = await answer();
    if (mine !== asked) return;
    if (page) adopt(page);
    else document.title = "No answer · model-monitor";
    const age = `These figures are from ${byId("taken").textContent} UTC.`;
    warn(!page ? `The daemon does not answer. ${age}` : paused ? `Refreshing is paused. ${age}` : "");
    settle();
    if (!paused) timer = setTimeout(refresh, document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
  }

  function showChosen() {
    const panes = [...document.querySelectorAll(".pane")];
    const chosen = panes.find((pane) => pane.dataset.answers.split(" ").includes(location.search.slice(1))) ?? panes[0];
    for (const pane of panes) pane.hidden = pane !== chosen;
    settle();
  }

  const show = live ? refresh : showChosen;

  document.addEventListener("click", async (event) => {
    const link = event.target.closest("a[data-show]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const { search, hash } = link;
    try {
      history.pushState(null, "", search);
    } catch {
      // Some browsers let a file change no part of its address. Loading it anew comes to the same.
      return location.assign(link.href);
    }
    await show();
    if (hash) {
      shownPane().querySelector("h2").focus({ preventScroll: true });
      byId("model").scrollIntoView();
    }
  });
  addEventListener("popstate", show);

  if (live) {
    document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
    byId("pause").addEventListener("click", () => {
      paused = !paused;
      byId("pause").setAttribute("aria-pressed", paused);
      byId("pause").textContent = paused ? "Resume refreshing" : "Pause refreshing";
      refresh();
    });
    timer = setTimeout(refresh, REFRESH_MS);
    settle();
  } else {
    showChosen();
  }
})();
