// Runs a live page's buttons: silence, accept, undo, download, and giving the token.
// The dialogs are outside <main>, so a refresh leaves them and their half-typed text alone.
(() => {
  const NOTICE_MS = 8000;
  const byId = (id) => document.getElementById(id);
  const lacksToken = () => byId("main").hasAttribute("data-needs-token") && !Daemon.hasToken();
  let noticeTimer;

  function tell(text) {
    clearTimeout(noticeTimer);
    byId("notice").textContent = text;
    noticeTimer = setTimeout(() => (byId("notice").textContent = ""), NOTICE_MS);
  }

  // Shows a dialog's field for the token only while the token is needed.
  function askForToken(form) {
    form.elements.token.disabled = form.elements.token.closest("label").hidden = !lacksToken();
  }

  // Opens a dialog, and runs `work` with its fields when it is submitted. An error keeps it open, with what was typed.
  function ask(name, texts, work) {
    const dialog = byId(`${name}-dialog`), form = dialog.querySelector("form"), error = form.querySelector(".error");
    form.reset();
    error.textContent = "";
    for (const slot of form.querySelectorAll("[data-text]")) slot.textContent = texts[slot.dataset.text];
    askForToken(form);
    let isBusy = false;
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (isBusy) return;
      isBusy = true;
      try {
        const fields = Object.fromEntries(new FormData(form));
        if (fields.token) await Daemon.tryToken(fields.token.trim());
        const outcome = await work(fields);
        dialog.close();
        form.reset();
        await finish(outcome);
      } catch (failure) {
        error.textContent = failure.message;
        askForToken(form);
      } finally {
        isBusy = false;
      }
    };
    dialog.showModal();
  }

  // Shows the effect of an action. If its button has gone, the focus moves to what has changed.
  async function finish(outcome) {
    await Page.refresh();
    tell(outcome);
    if (document.activeElement === document.body) (byId("changes") ?? byId("incident") ?? byId("status")).focus();
  }

  // Runs `work` at once, or after asking for the token.
  async function withToken(work) {
    if (lacksToken()) return ask("token", {}, work);
    try {
      await finish(await work());
    } catch (failure) {
      if (lacksToken()) ask("token", {}, work);
      else tell(failure.message);
    }
  }

  const ACTIONS = {
    silence({ incident, model }) {
      byId("silence-model").hidden = !model;
      ask("silence", { model }, async ({ length, comment, scope }) => {
        const match = scope === "model" ? { model } : { incident };
        await Daemon.change("POST", "v1/silences", { for: length.trim(), comment, ...match });
        return `Silenced for ${length}.`;
      });
    },
    accept: ({ model }) => ask("accept", { model }, async () => {
      await Daemon.change("POST", "v1/baseline/reset", { model });
      return `The present state of ${model} is accepted as normal.`;
    }),
    unsilence: ({ silence }) => withToken(async () => {
      await Daemon.change("DELETE", `v1/silences/${encodeURIComponent(silence)}`);
      return "The silence has ended.";
    }),
    unaccept: ({ model, reset }) => withToken(async () => {
      await Daemon.change("POST", "v1/baseline/undo", { model, reset: Number(reset) });
      return `The earlier baseline of ${model} is back. Its alerts fire again at the next check, if the cause remains.`;
    }),
    token: () => withToken(() => "The token is saved for this tab."),
    forget() {
      Daemon.forgetToken();
      finish("This tab has forgotten the token.");
    },
    cancel: (_, button) => button.closest("dialog").close(),
  };

  // A plain link would not carry the token, or say why a file is refused.
  async function download(link) {
    tell("Preparing the file…");
    try {
      const href = URL.createObjectURL(await (await Daemon.read(link.href)).blob());
      Object.assign(document.createElement("a"), { href, download: link.download }).click();
      setTimeout(() => URL.revokeObjectURL(href), NOTICE_MS);
      tell(`Downloaded ${link.download}.`);
    } catch (failure) {
      tell(failure.message);
    }
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-action]"), link = event.target.closest("a[download]");
    if (button) ACTIONS[button.dataset.action](button.dataset, button);
    if (link) {
      event.preventDefault();
      download(link);
    }
  });

  // The browser loaded this page without the token, so it lacks what only the token shows.
  if (Daemon.hasToken()) Page.refresh();
})();
