// Sends a live page's requests to the daemon, with the token once the user has given it.
// The token is sent as a bearer token, which no other site can make a browser do. It is kept for this tab only.
const Daemon = (() => {
  const KEY = `model-monitor token ${location.pathname}`;
  let token = null;
  try {
    token = sessionStorage.getItem(KEY);
  } catch {
    // The browser blocks storage, so the token lasts until the page is loaded again.
  }

  function keepToken(text) {
    token = text;
    try {
      if (text) sessionStorage.setItem(KEY, text);
      else sessionStorage.removeItem(KEY);
    } catch {
      // As above.
    }
    document.getElementById("forget-token").hidden = !text;
  }

  // A header holds bytes, so the token is sent as UTF-8.
  const bearer = (text) => ({ Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(text))}` });

  // Fetches a route. A token that the daemon no longer accepts is forgotten.
  async function request(route, options = {}) {
    const reply = await fetch(route, { ...options, headers: { ...(token && bearer(token)), ...options.headers } });
    if (reply.status === 401) keepToken(null);
    return reply;
  }

  // Returns a good reply. Otherwise it throws an error whose message is for the user.
  async function succeeded(pending) {
    const reply = await pending.catch(() => {
      throw new Error("The daemon does not answer.");
    });
    if (reply.ok) return reply;
    if (reply.status === 401) throw new Error("That is not the daemon's token.");
    const { detail } = await reply.json().catch(() => ({}));
    throw new Error(typeof detail === "string" ? detail : `The daemon answered ${reply.status}.`);
  }

  async function tryToken(text) {
    await succeeded(fetch("-/token", { method: "POST", headers: bearer(text) }));
    keepToken(text);
  }

  async function change(method, route, body) {
    const options = { method, headers: { "Content-Type": "application/json" }, body: body && JSON.stringify(body) };
    return (await succeeded(request(route, options))).json();
  }

  keepToken(token);
  return {
    request,
    change,
    tryToken,
    read: (route, options) => succeeded(request(route, options)),
    forgetToken: () => keepToken(null),
    hasToken: () => Boolean(token),
  };
})();
