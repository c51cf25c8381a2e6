// The page: a list of conversations, the open one, and the box to write in.

import * as api from "./api.js";
import { copyButton, element, markdown } from "./markdown.js";
import * as store from "./store.js";

const $ = (id) => document.getElementById(id);
const notify = (text) => ($("notice").textContent = text);
const unsaved = (error) => notify(`This browser cannot keep the conversation: ${error?.message}`);
const button = (label, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, [label]);
const blank = () => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages: [] });

let chats = [];
let chat = blank();
let attached = []; // data URLs
let writing = null; // the AbortController of the reply in progress

// Conversations

function show(chosen) {
  writing?.abort();
  chat = chosen;
  history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
  if ([...$("model").options].some((option) => option.value === chat.model)) $("model").value = chat.model;
  $("menu").setAttribute("aria-expanded", false);
  drawChats();
  drawMessages();
  $("text").focus();
}

function keep(changed) {
  if (changed.deleted) return;
  changed.updated = Date.now();
  changed.title = changed.messages[0]?.content.slice(0, 80) || "Image";
  chats = [changed, ...chats.filter((each) => each !== changed)];
  store.save(changed).catch(unsaved);
  drawChats();
}

function forget(old) {
  if (!confirm(`Delete "${old.title}"?`)) return;
  old.deleted = true;
  chats = chats.filter((each) => each !== old);
  store.remove(old.id).catch(unsaved);
  if (old === chat) show(blank());
  else drawChats();
}

function drawChats() {
  const items = chats.map((each) => {
    const open = button(each.title, () => show(each));
    const remove = button("×", () => forget(each));
    if (each === chat) open.setAttribute("aria-current", true);
    remove.setAttribute("aria-label", `Delete ${each.title}`);
    return element("li", {}, [open, remove]);
  });
  $("chats").replaceChildren(...items);
}

// Messages

function drawMessages() {
  $("messages").replaceChildren(...chat.messages.map((each) => (each.role === "user" ? asked : answered)(each)));
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function asked(message) {
  const images = message.images.map((src) => element("img", { src, alt: "An attached image" }));
  const text = element("div", { className: "text", dir: "auto" }, [message.content]);
  const last = message === chat.messages.findLast((each) => each.role === "user");
  const footer = element("footer", {}, last ? [button("Edit", () => edit(message))] : []);
  return element("article", { className: "user" }, [...images, text, footer]);
}

function answered(message) {
  const thought = element("details", {}, [element("summary", {}, ["Thoughts"]), element("div")]);
  const text = element("div", { className: "text", dir: "auto" });
  const node = element("article", { className: "assistant" }, [thought, text, element("footer")]);
  fill(node, message);
  return node;
}

// Updates the node in place, so that a thought which the reader has opened stays open.
function fill(node, message, busy = false) {
  const [thought, text, footer] = node.children;
  node.setAttribute("aria-busy", busy);
  thought.hidden = !message.thinking;
  patch(thought.lastChild, markdown(message.thinking));
  const failure = message.error ? [element("p", { className: "error" }, [message.error])] : [];
  patch(text, [...markdown(message.content), ...failure]);
  const actions = message.content ? [copyButton(message.content)] : [];
  if (message === chat.messages.at(-1)) actions.push(button("Retry", retry));
  footer.replaceChildren(...(busy ? [] : [...actions, element("span", {}, [message.note])]));
}

// Keeps the blocks that have not changed, and with them the reader's selection.
function patch(parent, nodes) {
  let same = 0;
  while (same < nodes.length && nodes[same].isEqualNode(parent.children[same] ?? null)) same++;
  while (parent.children.length > same) parent.lastChild.remove();
  for (const node of nodes.slice(same)) parent.append(node);
}

function edit(message) {
  writing?.abort();
  chat.messages.length = chat.messages.indexOf(message);
  $("text").value = [message.content, $("text").value].filter(Boolean).join("\n");
  attached = [...message.images, ...attached];
  drawAttached();
  drawMessages();
  $("text").focus();
}

function retry() {
  if (writing) return;
  chat.messages.pop();
  answer();
}

async function answer() {
  const current = chat;
  const messages = current.messages
    .filter((each) => each.role === "user" || each.content)
    .map(({ role, content, images, thinking }) => ({ role, content, images, thinking }));
  const model = (current.model = $("model").value);
  const think = $("think").value ? $("think").value === "true" : null;
  const message = { role: "assistant", content: "", thinking: "", note: `${model} · stopped` };
  current.messages.push(message);
  keep(current);
  show(current);
  const node = $("messages").lastChild;
  const draw = (busy) => {
    const box = $("scroller");
    const following = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
    fill(node, message, busy);
    if (following) box.scrollTop = box.scrollHeight;
  };
  let frame = 0;
  setWriting(new AbortController());
  draw(true);
  try {
    for await (const line of api.reply({ model, messages, think }, writing.signal)) {
      message.content += line.message.content;
      message.thinking += line.message.thinking ?? "";
      if (line.done) message.note = summary(model, line);
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        draw(true);
      });
    }
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(message, { error: error.message, note: model });
  }
  cancelAnimationFrame(frame);
  setWriting(null);
  draw(false);
  if (current.messages.includes(message)) keep(current);
}

function summary(model, { eval_count: tokens, eval_duration: nanoseconds, done_reason: reason }) {
  // The first token comes from the prefill. Unless the reply was cut, an end token makes up for it.
  const steps = tokens - (reason === "length");
  const rate = steps > 0 && `${((steps * 1e9) / nanoseconds).toFixed(1)} tokens/s`;
  const full = reason === "length" && "the context is full";
  return [model, `${tokens} tokens`, rate, full].filter(Boolean).join(" · ");
}

function setWriting(controller) {
  const focused = [$("send"), $("stop")].includes(document.activeElement);
  writing = controller;
  $("send").hidden = Boolean(writing);
  $("stop").hidden = !writing;
  if (focused) $("text").focus();
}

// The composer

function attach(files) {
  notify("");
  for (const file of files) {
    if (!file.type.startsWith("image/")) {
      notify(`${file.name} is not an image.`);
      continue;
    }
    const reader = new FileReader();
    reader.onerror = () => notify(`${file.name} cannot be read.`);
    reader.onload = () => {
      attached.push(reader.result);
      drawAttached();
    };
    reader.readAsDataURL(file);
  }
}

function drawAttached() {
  const thumbnails = attached.map((src, index) => {
    const remove = () => {
      attached.splice(index, 1);
      drawAttached();
    };
    return button(element("img", { src, alt: "Remove this image" }), remove, { title: "Remove" });
  });
  $("attached").replaceChildren(...thumbnails);
}

async function listModels() {
  try {
    const [names, chosen] = [await api.chatModels(), chat.model ?? localStorage.getItem("model")];
    $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    notify(names.length ? "" : "The server has no chat model. Get one with: nopal pull smollm2");
  } catch (error) {
    notify(error.message);
  }
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (!$("model").value) await listModels();
  const content = $("text").value;
  if (writing || !$("model").value || !(content.trim() || attached.length)) return;
  chat.messages.push({ role: "user", content, images: attached });
  [$("text").value, attached] = ["", []];
  notify("");
  drawAttached();
  answer();
};
$("text").onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("text").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || types.includes("text/rtf")) return; // an office program adds a picture of its text
  event.preventDefault();
  attach(files);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") writing?.abort();
};
document.onvisibilitychange = () => {
  if (writing && document.hidden) keep(chat); // the tab may be closing
};
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("attach").onclick = () => $("files").click();
$("stop").onclick = () => writing?.abort();
$("new").onclick = () => show(blank());
$("menu").onclick = () => $("menu").setAttribute("aria-expanded", $("menu").getAttribute("aria-expanded") !== "true");
$("model").onchange = () => localStorage.setItem("model", $("model").value);

const stored = await store.all().catch((error) => {
  unsaved(error);
  return [];
});
chats = [...chats, ...stored.sort((a, b) => b.updated - a.updated)];
if (!writing) show(chats.find((each) => `#${each.id}` === location.hash) ?? chat);
await listModels();
