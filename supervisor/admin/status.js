"use strict";
const POLL_MS = 500, PATIENCE_MS = 4000, LONG_PATIENCE_MS = 60000, RESTART_PATIENCE_MS = 3600000, NOTE_MS = 8000;
const FAILING_S = 15, RECENT_S = 60, SMOOTH = 5, MOST_REQUESTS = 100;
const TONES = { ready: "good", standby: "good", starting: "warn", draining: "warn", restarting: "bad", failed: "bad", stopped: "plain" };
const VERBS = { crashed: "crashed", silent: "froze", stalled: "stalled", unreachable: "is unreachable", sibling: "went down with its group" };
const ROUTINE = ["start", "restart", "ready", "standby", "stop", "change", "incident", "host_joined"];
const SEVERE = ["verdict", "failed", "requests_failed"];
// The replicas whose restart this page has asked for, until the answer comes.
const asked = new Set();
const $ = id => document.getElementById(id);

// Every string that reaches the page goes through here, and so is a text node or an attribute's value.
function h(tag, attributes, ...children) {
  const svg = ["svg", "path", "rect"].includes(tag);
  const node = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes))
    if (value !== false && value != null) node.setAttribute(name, value);
  node.append(...children.flat().filter(child => child !== false && child != null));
  return node;
}

// Changes only what differs, so that a selection, a focus or an open stack survives each poll.
function patch(parent, wanted) {
  const keyed = new Map([...parent.children].filter(n => n.dataset.key).map(n => [n.dataset.key, n]));
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null, key = fresh.dataset?.key;
    const old = key ? keyed.get(key) : here?.dataset?.key ? null : here;
    keyed.delete(key);
    if (old?.nodeName !== fresh.nodeName) return parent.insertBefore(fresh, here);
    if (old !== here) parent.insertBefore(old, here);
    if (old.nodeType === Node.TEXT_NODE) return old.data === fresh.data || (old.data = fresh.data);
    for (const name of old.getAttributeNames())
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    patch(old, [...fresh.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const span = s => s < 10 ? `${s.toFixed(1)} s` : s < 120 ? `${Math.round(s)} s` : s < 7200 ? `${Math.round(s / 60)} min`
  : s < 172800 ? `${Math.round(s / 3600)} h` : `${Math.round(s / 86400)} days`;
const amount = x => x.toLocaleString("en", { maximumFractionDigits: x < 10 ? 1 : 0 });
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
function clock(time) {
  const date = new Date(time * 1000), today = date.toDateString() === new Date().toDateString();
  const day = date.toLocaleDateString("en-GB", { day: "numeric", month: "short", year: "numeric" });
  return `${today ? "" : `${day} `}${date.toLocaleTimeString("en-GB")}`;
}
const isFault = event => event.event === "verdict" && event.reason !== "sibling" || event.event === "report";
const verb = event => event.event === "report" && !event.reason ? "left a request waiting"
  : isFault(event) || event.event === "verdict" ? VERBS[event.reason] ?? event.reason
  : event.event === "requests_failed" ? `failed ${plural(event.request_count, "request")} with ${event.reason}`
  : event.event.replaceAll("_", " ");
const symptom = actor => actor.symptom === "silent" ? [`${actor.name} is silent`, `No heartbeat for ${span(actor.heartbeat_age_s)}.`]
  : [`${actor.name} is not moving`, `No progress for ${span(actor.progress_age_s)} in ${actor.activity}.`];

// The actor that a standby stands by for. Any other name stays as it is.
const served = name => name.replace(/\.standby$/, "");

// The worst thing that is true of the actors now, as [tone, title, detail], or nothing.
function troubleOfActors({ actors, replica_of }) {
  const first = state => actors.find(a => a.state === state && a.last_exit?.reason !== "sibling")
    ?? actors.find(a => a.state === state);
  const showing = name => actors.find(a => a.symptom === name);
  let actor;
  if ((actor = first("failed")))
    return ["bad", `${actor.name} has failed`, actor.last_exit?.detail];
  if ((actor = showing("silent") ?? showing("stalled")))
    return ["warn", ...symptom(actor)];
  if ((actor = showing("waiting")))
    return ["warn", `${replica_of[served(actor.name)]} is not moving`, `Its ranks have waited ${span(actor.progress_age_s)} for each other.`];
  if ((actor = first("restarting")))
    return [actor.last_exit?.reason === "requested" ? "warn" : "bad", `${actor.name} is restarting`, actor.last_exit?.detail];
  const others = actors.filter(a => TONES[a.state] !== "good");
  if (others.length)
    return ["warn", `${actors.length - others.length} of ${actors.length} actors are ready`,
      `${others.slice(0, 6).map(a => `${a.name} is ${a.state}`).join(", ")}.`];
}

function headline(status) {
  const { actors, events, failure, unready, stopping, reload, now } = status;
  if (stopping) return ["bad", "Vigil is stopping", `${stopping}.`];
  const trouble = troubleOfActors(status), failing = failure && now - failure.time < FAILING_S;
  if (unready) {
    const [, title, detail] = trouble ?? [, "Vigil is not ready"];
    return ["bad", title, [detail?.replace(/\.?$/, "."), `/ready fails: ${unready}.`].filter(Boolean).join(" ")];
  }
  if (failing && !failure.has_own_event) {
    const cause = `${failure.code} at ${failure.actor}, ${span(now - failure.time)} ago: ${failure.detail}`;
    // A failure of a moment ago must not hide an actor that is in trouble now.
    return trouble ? ["bad", trouble[1], `${trouble[2] ?? ""} Requests are failing: ${cause}`]
      : ["bad", "Requests are failing", cause];
  }
  if (reload && trouble?.[0] !== "bad" && !actors.some(a => a.symptom)) return ["warn", "Vigil is reloading", `${reload.step[0].toUpperCase()}${reload.step.slice(1)}.`];
  if (trouble) return trouble;
  const fault = events.findLast(e => isFault(e) && e.generation === status.generation), title = `All ${actors.length} actors are ready`;
  if (!fault) return [failing ? "warn" : "good", title, failing ? failure.detail : ""];
  const resumed = fault.resumed_count ? `, ${fault.resumed_count} resumed` : "";
  const cost = fault.request_count ? `, with ${plural(fault.request_count, "request")}${resumed}` : "";
  const detail = now - fault.time < RECENT_S ? `: ${fault.detail}` : "";
  return [failing ? "warn" : "good", title, `${fault.actor} ${verb(fault)} ${span(now - fault.time)} ago${cost}${detail}.`];
}

function say(tone, title, detail) {
  $("banner").className = tone;
  patch($("banner"), [h("b", {}, title), h("span", {}, " ", detail)]);
  document.title = `${tone === "good" ? "" : "(!) "}Vigil`;
}

function charts({ history, events, now }) {
  const window_s = Math.max(60, now - (history[0]?.[0] ?? now));
  const x = time => (100 - 100 * (now - time) / window_s).toFixed(2);
  const series = (key, per) => history.slice(1).map(([time, totals], index) => {
    const [before, earlier] = history[Math.max(0, index + 1 - SMOOTH)];
    const rise = name => (totals[name] ?? 0) - (earlier[name] ?? 0);
    return [time, per ? rise(key) / rise(per) / 1e6 : rise(key) / (time - before)];
  }).filter(([, value]) => Number.isFinite(value));
  const marks = events.filter(e => isFault(e) && now - e.time < window_s).map(e => `M${x(e.time)} 0v100`).join("");
  const chart = (title, show, points, failures = []) => {
    const top = Math.max(0, ...[...points, ...failures].map(p => p[1]));
    const line = each => each.map(([time, value], i) => `${i ? "L" : "M"}${x(time)} ${(100 - 94 * value / (top || 1)).toFixed(1)}`).join("");
    const [time, value] = points.at(-1) ?? [];
    return h("section", {}, h("h2", {}, title),
      h("div", { class: "figure" }, h("b", {}, now - time < SMOOTH ? show(value) : "–"),
        h("span", { class: "dim" }, top ? `peak ${show(top)} in ${span(window_s)}` : "")),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
        h("path", { class: "area", d: points.length ? `${line(points)}V100H${x(points[0][0])}Z` : "" }),
        h("path", { class: "trace", d: line(points) }),
        h("path", { class: "trace failures", d: failures.some(p => p[1]) ? line(failures) : "" }),
        h("path", { class: "mark", d: marks })));
  };
  return [
    chart("Output tokens a second", amount, series("generated_tokens")),
    chart("Prompt tokens a second", amount, series("prompt_tokens")),
    chart("Requests a second", amount, series("requests"), series("failed")),
    chart("Mean time to first token", s => s < 1 ? `${Math.round(s * 1000)} ms` : span(s), series("first_token_us", "first_tokens")),
  ];
}

function memory({ kv_blocks, kv_blocks_used, capacity_bytes, leased_bytes, cached_bytes }) {
  const width = share => (share ? Math.max(3, 100 * share) : 0).toFixed(1), mb = bytes => amount(bytes / 2 ** 20);
  const bar = (used, cached = 0) => h("svg", { class: "bar", "aria-hidden": true },
    h("rect", { class: "cached", height: "100%", width: `${width(used + cached)}%` }),
    h("rect", { height: "100%", width: `${width(used)}%` }));
  if (kv_blocks) return [bar(kv_blocks_used / kv_blocks), `${amount(kv_blocks_used)} of ${amount(kv_blocks)} blocks`];
  if (!capacity_bytes) return [];
  return [bar(leased_bytes / capacity_bytes, cached_bytes / capacity_bytes),
    `${mb(leased_bytes)} of ${mb(capacity_bytes)} MB`, h("span", { class: "dim" }, `, ${mb(cached_bytes)} cached`)];
}

const number = (label, value, tone) =>
  h("td", { class: tone ? `number toned ${tone}` : value ? "number" : "number dim", "data-label": label }, value === "" ? null : String(value));
const pill = (tone, text) => h("td", {}, h("span", { class: `pill ${tone ?? "plain"}` }, text));
const restarts = ({ restarts, last_exit }) => number("restarts", restarts, restarts && last_exit?.reason !== "requested" && "bad");

const stateOf = ({ symptom, state }) => symptom === "waiting" ? pill("plain", "waiting") : symptom ? pill("warn", "stuck") : pill(TONES[state], state);

// The generation that a reload is starting or draining. Its actors have the names of the current ones.
const otherGenerations = ({ reload, generation: current }) => (reload?.others ?? []).flatMap(({ generation, actors }) => [
  h("tr", { class: "group", "data-key": `generation ${generation}` },
    h("td", { colspan: 10, class: "depth0" }, `generation ${generation}, which ${generation > current ? "is starting" : "is draining"}`)),
  ...actors.map(actor => h("tr", { class: "member", "data-key": `${generation} ${actor.name}` },
    h("td", { class: "depth1" }, h("b", {}, actor.name)), stateOf(actor), h("td", { class: "wide dim" }, actor.activity),
    number("heartbeat", actor.pid ? span(actor.heartbeat_age_s) : ""), number("in flight", actor.in_flight), number("queued", actor.mailbox_depth),
    h("td", {}, memory(actor.counters)), restarts(actor),
    h("td", { class: "dim", title: actor.host }, [...actor.devices, actor.pid && `pid ${actor.pid}`].filter(Boolean).join(", ")), h("td", {})))]);

function tree({ actors, paths, replica_of, reload }) {
  const rows = [], seen = new Set(), manyHosts = new Set(actors.map(a => a.host)).size > 1;
  for (const actor of actors) {
    const { name, pid, state } = actor, own = served(name), groups = paths[own].slice(1), replica = replica_of[own];
    const stuck = actor.symptom && actor.symptom !== "waiting";
    groups.forEach((group, depth) => seen.has(group) || seen.add(group) && rows.push(
      h("tr", { class: depth ? "group member" : "group", "data-key": group }, h("td", { colspan: 10, class: `depth${depth}` }, group))));
    const doing = actor.activity && actor.activity + (actor.symptom ? `, for ${span(actor.progress_age_s)}` : "");
    rows.push(h("tr", { "data-key": name, class: groups.length ? "member" : "" },
      h("td", { class: `depth${groups.length}` }, h("b", {}, name)),
      stateOf(actor),
      h("td", { class: stuck ? "wide toned warn" : "wide dim" }, doing),
      number("heartbeat", pid ? span(actor.heartbeat_age_s) : "", actor.symptom === "silent" && "warn"),
      number("in flight", actor.in_flight), number("queued", actor.mailbox_depth),
      h("td", {}, memory(actor.counters)),
      restarts(actor),
      h("td", { class: "dim", title: actor.host }, [manyHosts && actor.host, ...actor.devices, pid && `pid ${pid}`].filter(Boolean).join(", ")),
      h("td", { class: "number" }, own !== name ? "" : h("button", { "data-replica": replica, disabled: (state === "draining" || !!reload || asked.has(replica)) && "" },
        state === "stopped" ? "Start" : "Restart"))));
  }
  return rows;
}

const auxiliaryRows = auxiliaries => auxiliaries.map(each => h("tr", { "data-key": each.name },
  h("td", {}, h("b", {}, each.name)), pill(TONES[each.state], each.state), h("td", { "data-label": "for" }, each.owner),
  restarts(each), h("td", { class: "dim" }, [each.host, each.pid && `pid ${each.pid}`].filter(Boolean).join(", "))));

// Of each path only its end, and the threads that merely wait for work last.
function legible(stack) {
  const idle = thread => /^.*\n.*(in (_worker|_beat|run_forever)|runners\.py".* in run)\n/.test(thread);
  const threads = stack.replace(/File "[^"]*?((?:\/[^"/]+){2})"/g, 'File "…$1"').trim().split("\n\n");
  return threads.sort((a, b) => idle(a) - idle(b)).join("\n\n");
}

function requestsOf({ event, requests, request_count, resumed, resumed_count }) {
  if (!request_count) return null;
  const names = requests.map(name => resumed.includes(name) ? `${name} (resumed)` : name), more = request_count - names.length;
  const outcome = resumed_count ? `. ${resumed_count} resumed, and ${request_count - resumed_count} ended` : "";
  return h("p", {}, `${event === "verdict" ? "It held " : ""}${plural(request_count, "request")}${outcome}: `,
    h("span", { class: "mono" }, names.join(", ")), more > 0 && ` and ${more} more`);
}

function timeline({ events, generation }) {
  const shown = events.filter(e => e.event !== "restart" && e.event !== "start");
  const of = event => event.generation === generation || event.actor === "reload" || /^(host|ray)_/.test(event.event) ? "" : ` of generation ${event.generation}`;
  return shown.reverse().map(event => {
    const verdict = event.event === "verdict", { stack } = event;
    const tone = SEVERE.includes(event.event) ? "bad" : event.event === "ready" ? "good" : ROUTINE.includes(event.event) ? "plain" : "warn";
    const line = [h("time", {}, clock(event.time)), h("span", { class: `toned ${tone}` }, `${event.actor}${of(event)} ${verb(event)}`), `${event.event === "ready" ? "" : ":"} ${event.detail}`];
    const attributes = { class: "event", "data-key": `${event.time} ${event.actor} ${event.event}` };
    if (!verdict && !stack && !event.request_count) return h("div", attributes, line);
    return h("details", attributes, h("summary", {}, line), requestsOf(event),
      stack ? h("pre", {}, legible(stack)) : verdict && h("p", { class: "dim" }, "The process left no stack."));
  });
}

async function call(path, { body, patience = PATIENCE_MS } = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET", body: body && JSON.stringify(body), cache: "no-store",
    headers: key ? { Authorization: `Bearer ${key}` } : {}, signal: AbortSignal.timeout(patience),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error.message), { status: response.status, code: answer.error.code });
  return answer;
}

let heardAt = null, stopReason = null;
async function showStatus() {
  const main = document.querySelector("main");
  let status;
  try {
    status = await call("status.json");
  } catch (error) {
    main.classList.add("stale");
    $("login").hidden = error.status !== 401;
    if (error.status === 401)
      return say("warn", sessionStorage.getItem("key") ? "That is not admin.key" : "This page needs admin.key", "It is kept in this tab only.");
    const since = heardAt ? `What is shown is from ${clock(heardAt)}. ` : "";
    if (stopReason) return say("bad", "Vigil has stopped", `${stopReason}. ${since}`);
    return say("bad", "Lost the supervisor", `${since}Trying again. (${error.message})`);
  }
  heardAt = Date.now() / 1000;
  stopReason = status.stopping;
  main.classList.remove("stale");
  main.hidden = false;
  $("login").hidden = true;
  patch($("model"), [new Text(status.model.name)]);
  const { revision, fingerprint } = status.model;
  const identity = `${revision ? `revision ${revision.slice(0, 12)}, ` : ""}fingerprint ${fingerprint ?? "not read yet"}`;
  const generation = status.generation > 1 ? `generation ${status.generation}, ` : "";
  $("about").textContent = `${identity}, ${generation}version ${status.version}, up for ${span(status.now - status.began)}`;
  say(...headline(status));
  patch($("charts"), charts(status));
  patch($("actors"), [...tree(status), ...otherGenerations(status)]);
  patch($("events"), timeline(status));
  patch($("auxiliaries"), auxiliaryRows(status.auxiliaries));
  $("auxiliary-part").hidden = !status.auxiliaries.length;
}

// Apart from the rest, since the API has to answer it, and may be the one that hangs.
async function showRequests() {
  if (!heardAt || !$("login").hidden) return;
  const lone = text => [h("tr", {}, h("td", { colspan: 4, class: "dim" }, text))];
  try {
    const { requests } = await call("admin/requests"), more = requests.length - MOST_REQUESTS;
    const rows = requests.sort((a, b) => b.age_s - a.age_s).slice(0, MOST_REQUESTS).map(request => h("tr", {},
      h("td", { class: "wide mono" }, request.id), h("td", { "data-label": "at" }, request.actor),
      number("age", span(request.age_s)), h("td", { "data-label": "waits for" }, request.waiting_for)));
    $("requests-title").textContent = `${plural(requests.length, "request")} in flight`;
    patch($("requests"), rows.length ? [...rows, ...(more > 0 ? lone(`and ${more} younger ones`) : [])] : lone("None"));
  } catch (error) {
    $("requests-title").textContent = "Requests in flight";
    patch($("requests"), lone(`Unknown: ${error.message}`));
  }
}

// The supervisor may exit between two polls, so it answers this call as soon as it knows why.
async function awaitStop() {
  if (!heardAt || !$("login").hidden) return;
  const answer = await call("stopping.json", { patience: LONG_PATIENCE_MS }).catch(() => null);
  stopReason = answer?.stopping ?? stopReason;
}

let noteTimer;
function note(tone, text, lasting) {
  clearTimeout(noteTimer);
  Object.assign($("note"), { className: tone, textContent: text, hidden: false });
  if (!lasting) noteTimer = setTimeout(() => $("note").hidden = true, NOTE_MS);
}

// A call that got no answer may still be carried out, so only a refusal says "not restarted".
async function restart(replica, force) {
  asked.add(replica);
  note("plain", `Asked the supervisor to restart ${replica}.`, true);
  try {
    const body = { force, wait: true };
    await call(`admin/actors/${encodeURIComponent(replica)}/restart`, { body, patience: RESTART_PATIENCE_MS });
    note("good", `${replica} was restarted, and is ready.`);
  } catch (error) {
    const warning = `${error.message.split(";")[0]}. Restart it all the same? New requests may fail meanwhile.`;
    if (error.code === "last_replica" && confirm(warning)) return await restart(replica, true);
    if (error.code === "change_under_way") note("plain", `${replica} is being restarted already.`);
    else if (error.status) note("warn", `${replica} was not restarted: ${error.message}`);
    else note("warn", `The supervisor has not said whether ${replica} was restarted. The timeline will show it.`);
  } finally {
    asked.delete(replica);
  }
}

$("actors").addEventListener("click", ({ target }) => {
  const replica = target.dataset.replica;
  if (replica && !asked.has(replica) && confirm(`${target.textContent} ${replica}?`)) restart(replica, false);
});
$("login").addEventListener("submit", event => {
  event.preventDefault();
  // No key holds any other character, and a header cannot.
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^!-~]/g, "?"));
  $("key").value = "";
});
for (const show of [showStatus, showRequests, awaitStop])
  (function poll() { show().finally(() => setTimeout(poll, POLL_MS)); })();
