// The list of jobs, and the refresh that keeps the page live.

const PAUSE = 1000;
const MAX_ROWS = 200;

function overview({ jobs }) {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matches = (job) => words.every((word) => [job.name, job.phase, job.model, labelsOf(job)].join(" ").toLowerCase().includes(word));
  const found = jobs.filter(matches);
  // Of very many jobs, those that need a look must be among the ones shown.
  if (found.length > MAX_ROWS) found.sort((a, b) => Boolean(b.error) - Boolean(a.error));
  const counts = new Map();
  jobs.forEach(({ phase }) => counts.set(phase, (counts.get(phase) ?? 0) + 1));
  const note = (job) =>
    activity(job) ?? (job.error ? el("span", { class: "bad" }, job.error) : job.hold ?? (job.serving && !job.replica && !job.pods.length ? "unloaded" : ""));
  const rows = found.slice(0, MAX_ROWS).map((job) => [
    el("a", { href: link(job.name) }, job.name), badge(job.phase),
    el("span", { title: job.model }, job.model?.length > 44 ? `${job.model.slice(0, 20)}…${job.model.slice(-23)}` : job.model ?? "–"),
    code(job.release), commit(job.commit), note(job),
  ]);
  show(byId("counts"), [...counts].map(([phase, count]) => `${count} ${phase}`).join(" · "));
  show(byId("jobs"),
    rows.length ? table(["Job", "Phase", "Model", "Release", "Commit", "Now"], rows)
      : el("p", { class: "quiet" }, jobs.length ? "No job matches." : "There are no jobs yet. Add a spec to the source."),
    found.length > MAX_ROWS && el("p", { class: "quiet" }, `${found.length - MAX_ROWS} more; narrow the filter to see them.`));
}

function heading({ source, memory }) {
  const reference = source.reference?.replace(/^refs\/(heads|tags)\/|^HEAD$/, "");
  show(byId("source"), source.name, reference ? ` · ${reference}` : null, source.commit && [" · ", commit(source.commit)],
    ` · ${size(memory.used_bytes)}${Number.isSafeInteger(memory.budget_bytes) ? ` of ${size(memory.budget_bytes)}` : ""} loaded`);
}

function reveal(section) {
  for (const id of ["login", "overview", "job"]) byId(id).hidden = id !== section;
}

let latest = 0;
let timer;

async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  try {
    const [, , encoded, tab, detail] = location.hash.split("/");
    const name = decodeURIComponent(encoded ?? "");
    const all = await ask("jobs");
    const job = all.jobs.find((job) => job.name === name);
    const draw = job ? await jobPage(job, Object.hasOwn(TABS, tab) ? tab : "report", detail) : () => overview(all);
    if (turn !== latest) return;
    document.title = job ? `${job.name} · Enginery` : "Enginery";
    heading(all);
    show(byId("notices"),
      name && !job ? notice("bad", `There is no job “${name}”.`) : null,
      all.problems.map(({ message, hint }) => notice("bad", message, hint)),
      all.outbox.filter(({ error }) => error).map(({ target, waiting, error }) => notice("held", `${target} has ${waiting} undelivered: ${error}`)));
    reveal(job ? "job" : "overview");
    draw();
  } catch (error) {
    if (turn !== latest) return;
    if (error.status === 401) {
      show(byId("notices"));
      byId("login-error").textContent = sessionStorage.getItem("key") ? "That key was not accepted." : "";
      reveal("login");
      return byId("key").focus();
    }
    show(byId("notices"), notice("bad", error instanceof Refusal ? error.message : "The daemon does not answer; this is what it said last.", error.hint));
  }
  if (!document.hidden) timer = setTimeout(refresh, PAUSE);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and no key has them.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^ -~]/g, "?"));
  byId("key").value = "";
  refresh();
});
byId("filter").addEventListener("input", refresh);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
