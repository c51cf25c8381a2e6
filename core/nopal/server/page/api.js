// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.

const $ = (id) => document.getElementById(id);

async function call(path, options = {}) {
  for (;;) {
    const key = localStorage.getItem("key");
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey(key))) continue;
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error?.message ?? error ?? `The server answered ${response.status}.`);
  }
}

async function askForKey(refused) {
  $("refused").textContent = refused ? "The server refused that key." : "";
  $("key").value = $("login").returnValue = "";
  $("login").showModal();
  await new Promise((resolve) => ($("login").onclose = resolve));
  if ($("login").returnValue) localStorage.setItem("key", $("key").value.trim());
  return Boolean($("login").returnValue);
}

export async function chatModels() {
  const { data } = await (await call("v1/models")).json();
  return data.filter((model) => (model.purpose ?? "completion") === "completion").map((model) => model.id);
}

// Yields the lines of Ollama's /api/chat, whose last has the server's own counts and times.
export async function* reply(request, signal) {
  const response = await call("api/chat", { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.map((text) => JSON.parse(text))) {
      if (line.error) throw new Error(line.error);
      yield line;
      if (line.done) return;
    }
  }
}
