// The Markdown that models write, as DOM nodes. No string is ever parsed as HTML, and an image
// becomes a link, so a model's text can neither run a script nor make the browser fetch anything.

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,80} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;
const DIVIDER = /^[ |:]*-[ |:-]{0,2000}$/;
// Spans are of bounded length, so that marks which never close cost linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[*_`#|~<>!\\])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>[^\s()]{1,2000})\)/,
    /(?<url>https?:\/\/[^\s<>()]{0,2000}[^\s<>().,;:!?*'"])/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /(?<!\w)\*(?<em>[^\s*][^*\n]{0,999})(?<=\S)\*/,
    /(?<!\w)_(?<slanted>[^\s_][^_\n]{0,999})_(?!\w)/,
    /~~(?<del>\S.{0,999}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function copyButton(text) {
  const button = element("button", { type: "button", hidden: !navigator.clipboard }, ["Copy"]);
  button.onclick = async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (wanted) => {
    const start = at;
    while (at < lines.length && wanted(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|") && DIVIDER.test(lines[at + 1]);
  const atBlock = () => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[at])) || atTable();

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = FENCE.exec(line))) {
      at++;
      const closes = (each) => each.trim().startsWith(found[1]) && !/[^\s`~]/.test(each);
      const code = takeWhile((each) => !closes(each)).map((each) => outdent(each, indent(line)));
      nodes.push(listing(found[2].trim(), code.join("\n")));
      at++;
    } else if ((found = HEADING.exec(line))) {
      nodes.push(element(`h${found[1].length}`, {}, inline(found[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      const tag = found[2] ? "OL" : "UL";
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag, found[2] ? { start: +found[2] } : {}));
      at++;
      const rest = takeWhile((each) => !each.trim() || indent(each) > found[1].length + 1);
      const inner = [line.slice(found[0].length), ...rest.map((each) => outdent(each, found[0].length))];
      nodes.at(-1).append(element("li", {}, blocks(inner, depth + 1)));
    } else if (atTable()) {
      at += 2;
      const rows = takeWhile((each) => each.includes("|")).map((each) => row(each, "td"));
      nodes.push(element("table", {}, [row(line, "th"), ...rows]));
    } else {
      at++;
      const rest = takeWhile((each) => each.trim() && !atBlock());
      nodes.push(element("p", {}, inline([line, ...rest].join("\n"))));
    }
  }
  return nodes;
}

function indent(line) {
  return line.length - line.trimStart().length;
}

function outdent(line, most) {
  return line.slice(Math.min(indent(line), most));
}

function listing(language, code) {
  const caption = element("figcaption", {}, [element("span", {}, [language]), copyButton(code)]);
  return element("figure", {}, [caption, element("pre", { tabIndex: 0 }, [element("code", {}, [code])])]);
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let at = 0;
  for (const found of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, found.index), span(found[0], found.groups, depth + 1));
    at = found.index + found[0].length;
  }
  nodes.push(text.slice(at));
  return nodes;
}

function span(whole, { escaped, code, label, target, url, strong, em, slanted, del }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (strong) return element("strong", {}, inline(strong, depth));
  if (del) return element("del", {}, inline(del, depth));
  if (em ?? slanted) return element("em", {}, inline(em ?? slanted, depth));
  const href = target ?? url;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return whole;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, [label || href]);
}
