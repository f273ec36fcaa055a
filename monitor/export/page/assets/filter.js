// Narrows the models, their incidents and their notes to those that have the chosen tags and the typed words.
// The address holds the choice, as in ?tag=team%3Drisk&q=fraud, so that a team can bookmark its view.
// The headline and the alerts about the daemon itself are never narrowed.
const Filter = (() => {
  const ROWS_SHOWN = 15;
  const PARAMETERS = ["tag", "q"];
  const byId = (id) => document.getElementById(id);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const parts = (search) => search.replace(/^\?/, "").split("&").filter(Boolean);
  const isOurs = (part) => PARAMETERS.includes(part.split("=")[0]);
  const joined = (list) => (list.length ? `?${list.join("&")}` : "");
  let chosen = parts(location.search).filter(isOurs), showsAll = false;

  // Return a query string without the filter, or with the present one.
  const without = (search) => joined(parts(search).filter((part) => !isOurs(part)));
  const keptIn = (search) => joined([...parts(without(search)), ...chosen]);

  function choice() {
    const query = new URLSearchParams(chosen.join("&"));
    const tags = query.getAll("tag").map((text) => [text.split("=")[0], text.split("=").slice(1).join("=")]);
    return { tags: new Map(tags), text: query.get("q") ?? "" };
  }

  function fitting() {
    const { tags, text } = choice(), words = text.toLowerCase().split(/\s+/).filter(Boolean);
    return all("#status [data-name]").filter(({ dataset }) => {
      const own = JSON.parse(dataset.tags), pairs = Object.entries(own).map((pair) => pair.join("="));
      const searched = [dataset.name, dataset.label, ...pairs].join(" ").toLowerCase();
      return [...tags].every(([name, value]) => own[name] === value) && words.every((word) => searched.includes(word));
    });
  }

  // Returns the query string of the worst model that fits, or "" if nothing is filtered.
  const worst = () => (chosen.length && byId("filter") && fitting()[0]?.querySelector("a").search) || "";

  function setText(element, text) {
    if (element.textContent !== text) element.textContent = text;
  }

  function showControls(models, shown) {
    const { tags, text } = choice(), counts = new Map();
    if (byId("find").value !== text) byId("find").value = text;
    for (const select of all("#filter select")) {
      const value = tags.get(select.dataset.tag);
      select.selectedIndex = [...select.options].findIndex((each) => (each.value ? JSON.parse(each.value) : undefined) === value);
    }
    byId("clear-filter").hidden = !chosen.length;
    for (const { dataset } of shown) counts.set(dataset.label, (counts.get(dataset.label) ?? 0) + 1);
    const states = [...counts].map(([label, count]) => `${count} ${label.toLowerCase()}`).join(", ");
    const amount = `${chosen.length ? `${shown.length} of ` : ""}${models.length} models`;
    setText(byId("filter-count"), shown.length ? `${amount}: ${states}` : `None of the ${models.length} models matches.`);
  }

  function apply() {
    if (!byId("filter")) return;
    const models = all("#status [data-name]"), shown = fitting(), more = byId("all-models");
    const listed = new Set(more && !showsAll ? shown.slice(0, ROWS_SHOWN) : shown);
    for (const model of models) model.hidden = !listed.has(model);
    if (more) {
      more.hidden = shown.length <= ROWS_SHOWN;
      setText(more, showsAll ? `Show only the first ${ROWS_SHOWN}` : `Show all ${shown.length} models`);
    }
    const left = new Set(models.map((model) => model.dataset.name));
    for (const model of shown) left.delete(model.dataset.name);
    for (const part of all("#alerts [data-of], #notes [data-of]")) part.hidden = left.has(part.dataset.of);
    const hidden = all("#alerts > .incident[hidden]").length;
    byId("filtered-out").hidden = !hidden;
    setText(byId("filtered-out"), `The filter hides ${hidden} firing incident${hidden === 1 ? "" : "s"} of other models.`);
    showControls(models, shown);
  }

  function choose(pairs) {
    chosen = parts(new URLSearchParams(pairs).toString());
    try {
      history.replaceState(null, "", keptIn(location.search) || location.pathname);
    } catch {
      // Some browsers forbid this on a local file. The filter works without the address.
    }
    apply();
    document.dispatchEvent(new Event("filtered"));
  }

  document.addEventListener("input", (event) => {
    if (!event.target.closest("#filter")) return;
    const selects = all("#filter select").filter((select) => select.value), text = byId("find").value;
    const tags = selects.map((select) => ["tag", `${select.dataset.tag}=${JSON.parse(select.value)}`]);
    choose(text ? [...tags, ["q", text]] : tags);
  });
  document.addEventListener("click", ({ target }) => {
    if (target.id === "clear-filter") {
      choose([]);
      byId("find").focus();
    } else if (target.id === "all-models") {
      showsAll = !showsAll;
      apply();
    }
  });
  addEventListener("popstate", () => {
    chosen = parts(location.search).filter(isOurs);
    apply();
  });
  apply();
  return { apply, without, keptIn, worst };
})();
