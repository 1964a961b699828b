"use strict";
// Everything from the server enters the page as text nodes, never as markup.

const POLL_MS = 1000;
const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const whole = new Intl.NumberFormat("en").format;
const plural = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }).format;
const when = (event) => `${duration(event.seconds_ago)} ago (${clock(Date.now() - 1000 * event.seconds_ago)})`;

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function keyed(key, node) {
  node.key = key;
  return node;
}

// Makes the children like these by changing only what differs, so that text can be selected while the page goes on.
function update(parent, children) {
  const unused = [...parent.childNodes];
  const kept = children.map((fresh) => {
    const at = unused.findIndex((old) => old.nodeName === fresh.nodeName && old.key === fresh.key);
    if (at < 0) return fresh;
    const [old] = unused.splice(at, 1);
    if (old instanceof Text) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else {
      old.className = fresh.className;
      old.style.width = fresh.style.width;
      update(old, [...fresh.childNodes]);
    }
    return old;
  });
  unused.forEach((old) => old.remove());
  kept.forEach((node, at) => {
    // A node that is moved loses its selection, so the others make way for it.
    const selected = node.parentNode === parent && node.contains(getSelection().anchorNode);
    while (selected && parent.childNodes[at] !== node) parent.childNodes[at].remove();
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS(byId("chart").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function gauge(share, label = percent(share)) {
  const fill = element("i", "");
  fill.style.width = percent(Math.min(1, share));
  return element("span", "gauge", element("span", "bar", fill), element("span", "", label));
}

function drawChart(history) {
  const chart = byId("chart");
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [48, width - 44, 8, height - 20];
  const span = 30 * Math.max(1, Math.ceil((history[0]?.seconds_ago ?? 0) / 30 - 0.1));
  const peak = Math.max(1, ...history.map((point) => point.rows_per_second));
  const unit = 10 ** Math.floor(Math.log10(peak));
  const most = unit * Math.ceil((1.05 * peak) / unit);
  const x = (ago) => right - Math.min(1, ago / span) * (right - left);
  const y = (share) => bottom - share * (bottom - top);
  const label = (kind, x, y, anchor, text) => shape("text", { class: kind, x, y, "text-anchor": anchor }, text);
  const curve = (kind, share) =>
    shape("polyline", { class: kind, points: history.map((p) => `${x(p.seconds_ago)},${y(share(p))}`).join(" ") });
  chart.replaceChildren(
    ...[0, 0.5, 1].flatMap((at) => [
      shape("line", { x1: left, x2: right, y1: y(at), y2: y(at) }),
      label("rows", left - 6, y(at) + 4, "end", count(at * most)),
      label("wait", right + 6, y(at) + 4, "start", percent(at)),
      label("faint", x(at * span), height - 3, "middle", at ? `${at * span} s ago` : "now"),
    ]),
    curve("wait", (point) => point.wait_share),
    curve("rows", (point) => point.rows_per_second / most),
  );
}

function jobRow(job) {
  const length = job.endless ? "endless" : job.progress === null ? "length unknown" : gauge(job.progress);
  const facts = [
    `${whole(job.rows)} rows delivered in all`,
    `${count(job.rows_per_second)} rows/s`,
    plural(job.clients, "client"),
    job.recomputed_blocks && `${plural(job.recomputed_blocks, "block")} recomputed`,
    job.skipped_rows && `${plural(job.skipped_rows, "row")} skipped`,
  ].filter(Boolean);
  const line = (className, ...children) => keyed(className, element("div", className, ...children));
  const lines = (figures, className, words) =>
    Object.entries(figures).map(([name, value]) => keyed(className + name, element("div", className, ...words(name, value))));
  const about = [
    line("title", element("b", "name", job.title), " ", element("span", "faint", `input: ${job.source}`)),
    job.epoch !== null && line("position", `epoch ${job.epoch} · `, length),
    job.failure && line("failure", element("div", "failed", `failed ${when(job.failure)}`), element("pre", "", job.failure.reason)),
    !job.failure && line("verdict", element("span", job.bound, job.verdict)),
    job.waiting_for && job.bound !== "waiting" && line("waiting", `waiting for ${job.waiting_for}`),
    ...lines(job.barred_workers, "barred", (worker, why) => [`kept from worker ${worker}: ${why.split("\n")[0]}`]),
    ...lines(job.inputs, "mixed", (name, each) => [`${name}: ${plural(each.rows, "row")}, ${whole(each.passes)} passes`]),
    job.state !== "starting" && line("faint", facts.join(" · ")),
  ];
  const stages = lines(job.stage_shares, "stage", (stage, share) => [element("span", "", stage), gauge(share)]);
  return keyed(job.id, element("div", "job", element("div", "", ...about.filter(Boolean)), element("div", "", ...stages)));
}

function endedRow(job) {
  const about = ` · ${when(job.failure ?? job.end)} · ${plural(job.rows, "row")} delivered · ${job.end.reason}`;
  const title = [element("b", "name", job.title), " ", element("span", job.state, job.state), element("span", "faint", about)];
  const why = job.failure ? [element("pre", "", job.failure.reason)] : [];
  return keyed(job.id, element("div", "ended", element("div", "", ...title), ...why));
}

function workerRow(worker, jobs) {
  const store = gauge(worker.stored_bytes / worker.store_bytes, `${size(worker.stored_bytes)} of ${size(worker.store_bytes)}`);
  const barred = jobs.filter((job) => Object.hasOwn(job.barred_workers, worker.address)).map((job) => job.title);
  const state = [worker.state, element("span", "barred", barred.length ? `, kept from ${barred.join(", ")}` : "")];
  const cells = [[worker.address], [worker.executors], [gauge(worker.busy)], [store], [worker.tags.join(", ")], state];
  return keyed(worker.address, element("tr", "", ...cells.map((cell) => element("td", "", ...cell))));
}

function leftRow(worker) {
  const about = element("span", "faint", ` · ${when(worker.end)} · ${worker.end.reason}`);
  return keyed(worker.address, element("div", "ended", worker.address, " ", element("span", worker.state, worker.state), about));
}

function problemRow(problem) {
  const about = element("div", "faint", `${problem.worker} · ${when(problem)} · seen ${problem.count}×`);
  return keyed(problem.worker + problem.message, element("div", "", about, element("pre", "", problem.message)));
}

function draw({ cluster, jobs, ended_jobs, workers, left_workers, problems, skips, history }) {
  const fill = (id, children) => update(byId(id), children);
  byId("alert").hidden = !cluster.alert;
  fill("alert", [new Text(cluster.alert ?? "")]);
  fill("verdict", [new Text(cluster.verdict)]);
  const kind = cluster.verdict.match(/^\w*/)[0];
  byId("verdict").className = `card ${cluster.alert && kind === "trainer" ? "" : kind}`; // not green below a failure
  const figures = {
    "Rows per second": count(cluster.rows_per_second),
    "Bytes per second": size(cluster.bytes_per_second),
    "Trainer wait": percent(cluster.wait_share),
    "Workers": cluster.workers,
    "Recommended": cluster.recommended_workers,
    "Store fill": percent(cluster.store_fill),
  };
  const figure = ([name, value]) => element("div", "card", element("span", "faint", name), element("b", "", value));
  fill("figures", Object.entries(figures).map(figure));
  drawChart(history);
  fill("jobs", jobs.length ? jobs.map(jobRow) : [element("span", "faint", "No job is open.")]);
  fill("workers", workers.map((worker) => workerRow(worker, jobs)));
  const lists = {
    ended: ended_jobs.reverse().sort((a, b) => !a.failure - !b.failure).map(endedRow),
    left: left_workers.reverse().map(leftRow),
    problems: problems.reverse().map(problemRow),
    skips: skips.reverse().map(problemRow),
  };
  for (const [id, rows] of Object.entries(lists)) {
    fill(id, rows);
    byId(id).parentElement.hidden = !rows.length;
  }
}

let drawnAt = null;
let trouble = "";

// It runs on a timer of its own, since a request can hang.
function showAge() {
  const main = document.querySelector("main");
  const age = main.hidden || drawnAt === null ? 0 : Date.now() - drawnAt;
  const stale = age > 3 * POLL_MS || (age > 0 && Boolean(trouble));
  main.classList.toggle("stale", stale);
  update(byId("connection"), [new Text(`${stale ? `These figures are ${duration(age / 1000)} old. ` : ""}${trouble}`)]);
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  try {
    const options = { headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(5 * POLL_MS) };
    const reply = token ? await fetch("status.json", options) : null;
    const status = reply && reply.status !== 401 ? await reply.json() : null;
    byId("sign-in").hidden = Boolean(status);
    document.querySelector("main").hidden = !status;
    trouble = token && !status ? "The token is wrong." : "";
    if (status) {
      draw(status);
      drawnAt = Date.now();
    }
  } catch {
    trouble = "The dispatcher does not answer; trying again.";
  }
  showAge();
}

function takeTokenFromLink() {
  // Browsers never send the fragment, so the token reaches no log.
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}

async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim().replace(/[^ -~]/g, "?"));
  refresh();
});
addEventListener("hashchange", takeTokenFromLink);
document.addEventListener("visibilitychange", showAge);
setInterval(showAge, POLL_MS);
takeTokenFromLink();
poll();
