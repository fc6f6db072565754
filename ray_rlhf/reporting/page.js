const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

// What the reader has chosen survives a reload, in the tab's history.
const CONTROLS = { "details[id]": "open", "input[id]": "checked", "select[id]": "value" };

// Sections grow as a run goes on, so the place is kept as a distance from the heading above it.
function rememberPlace() {
  const choices = Object.entries(CONTROLS).flatMap(([selector, property]) =>
    all(selector).map((control) => [control.id, property, control[property]]),
  );
  const heading = all("h2[id]").findLast((each) => each.getBoundingClientRect().top <= 0);
  const distance = heading ? -heading.getBoundingClientRect().top : scrollY;
  history.scrollRestoration = "manual";
  history.replaceState({ choices, heading: heading?.id, distance }, "");
}

function showChosenAnswers() {
  const sides = all(".choice select").map((select) => select.value);
  for (const answer of all(".answer[data-run]")) {
    const side = sides.indexOf(answer.dataset.run);
    answer.hidden = side < 0;
    answer.style.order = side + 1;
  }
}

// Only the plots near the screen are drawn, so that a large sweep's page reloads quickly.
const drawn = new Set();

function draw(everything) {
  const omitted = all("#runs input:not(:checked)").map((box) => Number(box.value));
  for (const plot of all(".plot")) {
    const { top, bottom } = plot.getBoundingClientRect();
    if (drawn.has(plot) || !(everything || (bottom > -300 && top < innerHeight + 300))) continue;
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
    const traces = data.filter((trace) => !omitted.includes(trace.meta));
    Plotly.react(plot, traces, layout, { responsive: true, displayModeBar: false });
    drawn.add(plot);
  }
}

function follow(status) {
  for (const time of all("#status time")) {
    time.textContent = new Date(1000 * status.written).toLocaleString();
  }
  if (status.state !== "running") return;
  const age = Date.now() / 1000 - status.written;
  if (age > 3 * status.pause + 120) {
    byId("status").className = "silent";
    byId("alive").hidden = true;
    byId("silent").hidden = false;
    return;
  }
  const reload = () => {
    const isSelecting = String(getSelection()) !== "";
    if (document.hidden || isSelecting || !byId("reloads").checked) return setTimeout(reload, 1000);
    rememberPlace();
    location.reload();
  };
  const due = Math.min(Math.max(status.pause + 1 - age, status.pause / 2), status.pause + 1);
  setTimeout(reload, 1000 * due);
}

const place = history.state;
for (const [id, property, value] of place?.choices ?? []) {
  if (byId(id)) byId(id)[property] = value;
}
showChosenAnswers();
if (place) {
  const top = (byId(place.heading) ?? document.documentElement).getBoundingClientRect().top;
  scrollBy(0, top + place.distance);
  history.replaceState(null, "");
  addEventListener("pagehide", () => history.state || (history.scrollRestoration = "auto"));
}
draw(false);
for (const event of ["scroll", "resize"]) addEventListener(event, () => draw(false));
addEventListener("toggle", () => draw(false), true);
addEventListener("beforeprint", () => draw(true));
addEventListener("change", ({ target }) => {
  if (target.closest("#runs")) drawn.clear();
  showChosenAnswers();
  draw(false);
});
const stated = document.querySelector("meta[name=status]");
if (stated) follow(JSON.parse(stated.content));
