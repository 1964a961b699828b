"use strict";
// Everything from the server enters the page as text nodes, never as markup.

const POLL_MS = 1000;
const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const whole = new Intl.NumberFormat("en").format;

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
  const position = job.epoch === null ? [] : [`epoch ${job.epoch} `, job.progress === null ? "" : gauge(job.progress)];
  const facts = [
    `${whole(job.rows)} rows`,
    `${count(job.rows_per_second)} rows/s`,
    `${job.clients} client${job.clients === 1 ? "" : "s"}`,
    `${whole(job.recomputed_blocks)} blocks recomputed`,
    `${whole(job.skipped_rows)} rows skipped`,
  ];
  const title = [element("b", "name", job.name || `private ${job.id}`), " ", element("span", "faint", job.source)];
  const stages = Object.entries(job.stage_shares).map(([stage, share]) =>
    element("div", "stage", element("span", "", stage), gauge(share)),
  );
  const about = [
    element("div", "", ...title),
    element("div", "", ...position),
    element("div", `verdict ${job.bound}`, job.verdict),
    element("div", "faint", facts.join(" · ")),
  ];
  return element("div", "job", element("div", "", ...about), element("div", "", ...stages));
}

function workerRow(worker) {
  const store = gauge(worker.stored_bytes / worker.store_bytes, `${size(worker.stored_bytes)} of ${size(worker.store_bytes)}`);
  const state = worker.draining ? "draining" : "serving";
  const cells = [worker.address, worker.executors, gauge(worker.busy), store, worker.tags.join(", "), state];
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}

function problemRow(problem) {
  const when = `${problem.worker} · ${Math.round(problem.seconds_ago)} s ago · seen ${problem.count}×`;
  return element("div", "", element("div", "faint", when), element("pre", "", problem.message));
}

function draw({ cluster, jobs, workers, problems, history }) {
  byId("verdict").textContent = cluster.verdict;
  byId("verdict").className = `card ${cluster.verdict.match(/^\w*/)[0]}`;
  const figures = {
    "Rows per second": count(cluster.rows_per_second),
    "Bytes per second": size(cluster.bytes_per_second),
    "Trainer wait": percent(cluster.wait_share),
    "Workers": cluster.workers,
    "Recommended": cluster.recommended_workers,
    "Store fill": percent(cluster.store_fill),
  };
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) =>
      element("div", "card", element("span", "faint", name), element("b", "", value)),
    ),
  );
  drawChart(history);
  byId("jobs").replaceChildren(...(jobs.length ? jobs.map(jobRow) : [element("span", "faint", "No job is open.")]));
  byId("workers").replaceChildren(...workers.map(workerRow));
  byId("problems").replaceChildren(...problems.reverse().map(problemRow));
  byId("problems-card").hidden = !problems.length;
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  const main = document.querySelector("main");
  try {
    const options = { headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(5 * POLL_MS) };
    const reply = token ? await fetch("status.json", options) : null;
    const refused = !reply || reply.status === 401;
    byId("sign-in").hidden = !refused;
    main.hidden = refused;
    byId("connection").textContent = token && refused ? "The token is wrong." : "";
    // Drawing would drop a selection, such as an error that is being copied.
    if (!refused && getSelection().type !== "Range") draw(await reply.json());
    main.classList.remove("stale");
  } catch {
    byId("connection").textContent = "The dispatcher does not answer; trying again.";
    main.classList.add("stale");
  }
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
  getSelection().removeAllRanges();
  refresh();
});
addEventListener("hashchange", takeTokenFromLink);
takeTokenFromLink();
poll();
