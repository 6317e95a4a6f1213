// Whatever a model, a tool or a user wrote enters the page only as a text node, or escaped for Plotly's legends.
"use strict";

const byId = (id) => document.getElementById(id);
const shown = (value) => value?.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 1 }) ?? "–";
const escaped = (text) => text.replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

function table(headers, rows) {
  const head = element("tr", {}, ...headers.map((header) => element("th", { scope: "col" }, header)));
  return element("table", {}, head, ...rows.map((row) => element("tr", {}, ...row.map((cell) => element("td", {}, cell)))));
}

async function unpacked(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const share = (name, count) => (sums) => sums?.[count] ? (sums[name] ?? 0) / sums[count] : null;
const mean = (name) => share(name, `${name}/count`);
const DROPS = ["filtered", "failed", "stale", "surplus", "expired", "cancelled"];
const allDrops = (sums) => sums ? DROPS.reduce((total, reason) => total + (sums[`dropped/${reason}`] ?? 0), 0) : null;

// A figure has a line for each environment, unless it has `bars`, which are stacked.
const FIGURES = [
  { in: "outcomes", name: "Reward", says: "Mean of all that were graded, dropped or not", of: mean("reward") },
  { in: "outcomes", name: "Failed", says: "Share of the samples that ended with an error", of: mean("failed"), isShare: true },
  { in: "outcomes", name: "Dropped groups", says: "Groups that were not trained on, by reason", of: allDrops,
    bars: DROPS.map((reason) => [reason, (point) => total(point, `dropped/${reason}`)]) },
  { in: "outcomes", name: "Reward in the batch", says: "Mean of what the trainer got", of: mean("batch_reward") },
  { in: "outcomes", name: "Share of the batch", says: "Each environment's part of its groups", isShare: true,
    of: (sums, point) => point.kept ? (sums?.kept ?? 0) / point.kept : null },
  { in: "outcomes", name: "Length", says: "Mean sampled tokens of a sample", of: share("tokens", "samples") },
  { in: "outcomes", name: "Truncated", says: "Share of the samples that a limit cut off", of: share("truncated", "samples"), isShare: true },
  { in: "outcomes", name: "Staleness", says: "Mean versions behind, in the batch", of: mean("staleness") },
  { in: "times", name: "Queue", says: "Mean seconds that a sample waited for the fleet", of: mean("queue_seconds") },
  { in: "times", name: "Generation", says: "Mean seconds of a sample in the engine", of: mean("generation_seconds") },
  { in: "times", name: "Tools", says: "Mean seconds of an agent outside its model calls", of: mean("tool_seconds") },
  { in: "times", name: "Grading", says: "Mean seconds from the last answer to the reward", of: mean("grading_seconds") },
  { in: "times", name: "The trainer's step", says: "Seconds on the trainer's clock, for all environments",
    bars: [["waiting", "waiting"], ["training", "training"], ["waiting and training", "unsplit"]]
      .map(([label, name]) => [label, (point) => mean(name)(point.clock)]) },
];

let run, place = 0;
const environments = () => byId("environment").selectedIndex ? [run.environments[byId("environment").selectedIndex - 1]] : run.environments;
const total = (point, name) => environments().reduce((sum, one) => sum + (point.sums.get(one)?.[name] ?? 0), 0);
const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const placeOf = (step) => Math.max(0, run.points.findLastIndex((point) => point.first <= step));

function marker() {
  const x = run.points[place].first;
  return [{ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: style("--dim"), width: 1, dash: "dot" } }];
}

function lineOf(environment) {
  const index = run.environments.indexOf(environment), colors = style("--colors").split(/\s+/);
  return { color: colors[index % colors.length], width: 1.8, dash: ["solid", "dash", "dot"][Math.floor(index / colors.length)] };
}

function legendEntry(environment) {
  const { color, dash } = lineOf(environment), stroke = { solid: "solid", dash: "dashed", dot: "dotted" }[dash];
  return element("span", {}, element("span", { style: `border-top: 3px ${stroke} ${color}` }), environment);
}

function traces(figure) {
  const x = run.points.map((point) => point.first), colors = style("--colors").split(/\s+/);
  if (figure.bars) {
    // Bars take their colors from the other end, so that a reason does not look like an environment.
    const bars = figure.bars.map(([name, of], index) => ({ type: "bar", name, x, y: run.points.map(of), marker: { color: colors.at(-1 - index) } }));
    return bars.filter((trace) => trace.y.some(Boolean));
  }
  const lines = environments().map((name) => {
    const y = run.points.map((point) => figure.of(point.sums.get(name), point));
    // A value between two gaps has no line, so it needs a dot.
    const size = y.map((_, at) => y[at - 1] == null && y[at + 1] == null ? 5 : 0);
    return { name: escaped(name), x, y, line: lineOf(name), mode: size.some((dot, at) => dot && y[at] != null) ? "lines+markers" : "lines", marker: { size, opacity: 1, line: { width: 0 } } };
  });
  return lines.filter((trace) => trace.y.some((value) => value != null));
}

async function plot(figure) {
  const data = traces(figure), axis = { gridcolor: style("--line"), zeroline: false, automargin: true };
  const [first, last] = [run.points[0].first, run.points.at(-1).first];
  const nothing = { text: figure.bars ? "None" : "Not recorded", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 };
  await Plotly.react(figure.area, data, {
    xaxis: { ...axis, showgrid: false, range: [first - 0.5, last + 0.5], tickformat: ",d", dtick: last - first < 6 ? 1 : undefined },
    yaxis: { ...axis, fixedrange: true, rangemode: "tozero", tickformat: figure.isShare ? ".3~%" : "", visible: data.length > 0 },
    margin: { l: 8, r: 8, t: 8, b: 8 }, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: style("--text"), size: 11 }, hoverlabel: { bgcolor: style("--page"), namelength: 60 }, hovermode: "x unified",
    showlegend: Boolean(figure.bars), legend: { orientation: "h", y: -0.15, traceorder: "normal" },
    barmode: "stack", bargap: run.points.length > 100 ? 0 : 0.15, shapes: marker(), annotations: data.length ? [] : [nothing],
  }, { displayModeBar: false, responsive: true });
}

function transcript(pairs) {
  const cells = pairs.flatMap(([label, text]) => [element("dt", {}, label), element("dd", { className: label ? "" : "facts" }, text)]);
  return element("dl", {}, ...cells);
}

function groupView(group) {
  const facts = [group.environment, `step ${group.step}`, group.failures && group.size > 1 && `${group.failures} of ${group.size} failed`,
    group.reward != null && `mean reward ${shown(group.reward)}`,
    group.dropped ? `dropped as ${group.dropped}` : "trained on"].filter(Boolean);
  const error = group.kind === "failed" && element("div", { className: "bad" }, group.samples[0].error);
  const samples = group.samples.map((sample, index) => element("details", { open: index === 0 },
    element("summary", {}, sample.title, sample.error && element("div", { className: "bad" }, sample.error)),
    transcript([...sample.notes, ...sample.parts])));
  const rewards = group.rewards.map(shown).join(", ") + (group.size > group.rewards.length ? ", …" : "");
  const more = group.size > samples.length ? `${samples.length} of its ${group.size} samples are here. ` : "";
  return element("details", { className: "group" },
    element("summary", {}, element("b", {}, group.kind[0].toUpperCase() + group.kind.slice(1)), ": ", element("span", {}, facts.join(", ")), error),
    transcript([["task", group.task], ["rewards", rewards]].filter(([, text]) => text)), ...samples,
    element("p", { className: "dim" }, `${more}All of it: `, element("code", {}, `rollq show ${group.id} --archive ${run.argument}`)));
}

async function showStep(wanted) {
  const point = run.points[place = wanted], names = environments(), figures = FIGURES.filter((figure) => figure.of);
  const title = point.first === point.last ? `Step ${point.first}` : `Steps ${point.first} to ${point.last}`;
  byId("slider").value = place;
  byId("slider").ariaValueText = title;
  if (document.activeElement !== byId("step")) byId("step").value = point.first;
  const cell = (figure, value) => figure.isShare && value != null ? `${shown(100 * value)}%` : shown(value);
  const rows = names.filter((name) => point.sums.has(name)).map((name) => {
    const sums = point.sums.get(name);
    return [name, shown(sums.samples ?? 0), ...figures.map((figure) => cell(figure, figure.of(sums, point)))];
  });
  const { groups, left_out } = await unpacked(`groups-${wanted}`);
  if (wanted !== place) return;
  const headers = figures.map((figure) => figure.name + (figure.in === "times" ? " (s)" : ""));
  const clock = FIGURES.at(-1).bars.filter(([, of]) => of(point) != null).map(([label, of]) => `${shown(of(point))} s ${label}`);
  byId("figures").replaceChildren(rows.length ? table(["Environment", "Samples", ...headers], rows) : "No group of what is shown ended here.",
    element("p", { className: "dim" }, clock.length ? `The trainer spent ${clock.join(" and ")}.` : ""));
  byId("groups").replaceChildren(...groups.filter((group) => names.includes(group.filed_under)).map(groupView),
    left_out ? element("p", { className: "dim" }, `${left_out} more groups did not fit. Make a report of fewer steps with --steps.`) : "");
  byId("groups-title").textContent = title;
  clearTimeout(showStep.timer);
  // A held arrow key should not wait for all charts at each step.
  showStep.timer = setTimeout(() => FIGURES.forEach((figure) => Plotly.relayout(figure.area, { shapes: marker() })), 100);
}

function stepLink(step) {
  return element("a", { href: "#groups-title", onclick: () => void showStep(placeOf(step)) }, String(step));
}

async function showAll() {
  const causes = run.causes.filter((cause) => environments().includes(cause.environment));
  const rows = causes.map((cause) => [cause.environment,
    element("span", {}, cause.message, cause.other && element("div", { className: "dim" }, `and with other numbers, last: ${cause.other}`)),
    shown(cause.count), stepLink(cause.first), stepLink(cause.last)]);
  byId("causes").replaceChildren(rows.length ? table(["Environment", "Cause", "Times", "First step", "Last step"], rows) : element("p", {}, "Nothing has failed in what is shown. A grader that gives 0 is no failure, so look at Reward and Grading too."));
  byId("legend").replaceChildren(...environments().map(legendEntry));
  await Promise.all(FIGURES.map(plot));
  await showStep(place);
}

async function start() {
  run = await unpacked("run");
  for (const point of run.points) {
    point.kept = point.sums.reduce((sum, [, sums]) => sum + (sums.kept ?? 0), 0);
    point.sums = new Map(point.sums);
  }
  document.title = `${run.archive}: rollq report`;
  const skipped = `Skipped, and so missing from all figures: ${run.skipped_files} of the archive's files.`;
  byId("about").replaceChildren(
    element("p", { className: "dim" }, `${run.archive}, stream ${run.stream}: ${shown(run.samples)} samples in steps ${run.first_step} to ${run.last_step}. `,
      "A sample is a rollout or an episode. Click a chart, or use the slider, to choose a step."),
    ...run.notes.map((note) => element("p", {}, note)),
    ...(run.skipped_files ? [skipped, ...run.skipped] : []).map((line) => element("p", { className: "bad" }, line)));
  byId("environment").append(...run.environments.map((name) => element("option", {}, name)));
  for (const figure of FIGURES) {
    figure.area = element("div", { role: "img", ariaLabel: `${figure.name} by step. The table of the chosen step has its values.` });
    const caption = element("figcaption", {}, element("b", {}, figure.name), element("span", {}, figure.says));
    byId(figure.in).append(element("figure", {}, caption, figure.area));
  }
  place = byId("slider").max = run.points.length - 1;
  Object.assign(byId("step"), { min: run.first_step, max: run.last_step });
  byId("step").oninput = (event) => event.target.value && showStep(placeOf(event.target.valueAsNumber));
  byId("slider").oninput = (event) => showStep(event.target.valueAsNumber);
  byId("environment").onchange = showAll;
  matchMedia("(prefers-color-scheme: dark)").onchange = showAll;
  await showAll();
  for (const figure of FIGURES) {
    figure.area.on("plotly_click", (event) => showStep(event.points[0].pointIndex).then(() => byId("groups-title").scrollIntoView()));
  }
}

start();
