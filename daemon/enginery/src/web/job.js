// One job: its summary, and the views below it.

const TABS = { report: "Report", history: "History", logs: "Logs", chat: "Chat" };
const KEPT_LINES = 5000;
const link = (name, ...rest) => ["#/jobs", encodeURIComponent(name), ...rest].join("/");
const log = { job: null, lines: [] };

function activity({ build }) {
  if (build?.state !== "running") return null;
  const share = build.progress == null ? "" : ` ${Math.floor(100 * build.progress)}%`;
  const left = build.seconds_left >= 60 ? ` (${Math.round(build.seconds_left / 60)} min left)` : "";
  return el("span", {}, el("progress", { value: build.progress, "aria-label": "Progress" }), `${build.step ?? "starting"}${share}${left}`);
}

function summary(job) {
  const loaded = job.replica || job.pods.length ? "loaded" : "unloaded until a request comes";
  return [
    el("div", { class: "row" }, el("h1", {}, job.name), badge(job.phase), activity(job)),
    job.error && notice("bad", job.error, job.hint),
    job.hold && notice("held", job.hold, job.hint),
    job.unproven && notice("held", job.unproven),
    card(null, facts([
      ["Model", job.model],
      ["Spec names", job.spec_model],
      ["Release", code(job.release) ?? "none"],
      ...job.left.map((script) => ["Left to run", code(script)]),
      ["Serving", job.serving ? loaded : "no"],
      ["Spec", `${job.file}:${job.line}`],
      ["Commit", commit(job.commit)],
      ["Revision", commit(job.revision)],
      ["Aliases", job.aliases.join(", ")],
      ["Labels", labelsOf(job)],
    ])),
  ];
}

const labelsOf = (job) => Object.entries(job.labels).map((pair) => pair.join("=")).join(", ");

/** Green is kept for the release, so that a blocked engine that once passed does not look served. */
function verdict(report) {
  if (!report.passed) return badge("refused", "failed");
  return report.is_release ? badge("passed") : badge("passed", "quiet");
}

const role = (report) => report.is_release ? badge("current release", "good") : badge("not released", "held");

function otherReport(job, report) {
  const to = (text, ...build) => el("p", {}, el("a", { href: link(job.name, "report", ...build) }, text));
  if (report.release && !report.is_release) return to(`See the report of the release, ${report.release}`);
  if (report.latest_build > report.build) return to(`See the later build ${report.latest_build}`, report.latest_build);
  return null;
}

async function reportView(job, wanted) {
  const past = await askJob(job.name, "/history");
  if (!wanted && !past.releases.length && !past.builds.some((build) => build.engine)) {
    return card(null, el("p", { class: "quiet" }, "No build has reached the gate yet."));
  }
  const report = await askJob(job.name, Number(wanted) ? `/report?build=${Number(wanted)}` : "/report");
  const result = ({ passed, ran }) =>
    passed == null ? badge("skipped", "quiet") : badge((passed ? "passed" : "failed") + (ran === "elsewhere" ? " elsewhere" : ""));
  const flipped = report.eval?.flipped ?? [];
  return [
    card(["Build ", `${report.build}`, ": the engine ", code(report.engine), " ", verdict(report), " ", role(report)],
      otherReport(job, report),
      facts([
        ["Mean KL", figure(report.kl_mean)],
        ["99th percentile", figure(report.kl_p99)],
        ["Top-1 agreement", percent(report.top1)],
        ["Perplexity", figure(report.perplexity)],
        ["Tokens a second", figure(report.tokens_per_second)],
        [`Eval (${report.eval?.metric})`, figure(report.eval?.score)],
        [`Size in ${report.precision.weights}`, size(report.bytes)],
      ], "figures")),
    plots(past, (build) => link(job.name, "report", build.id)),
    card("Checks", table(["Check", "Result", "Detail"],
      report.checks.map((check) => [check.name, result(check), [check.detail, check.hint && el("div", { class: "quiet" }, `hint: ${check.hint}`)]]))),
    flipped.length > 0 && card("Cases that flipped", table(["Case", "", "Release → this engine"],
      flipped.map((flip) => [flip.case, flip.worse ? badge("worse", "bad") : badge("better", "good"), `${flip.before} → ${flip.after}`]))),
    card("Steps", facts(report.steps.map((step) => [step.name, `${step.seconds.toFixed(1)} s`]))),
  ];
}

async function historyView(job) {
  const { releases, builds } = await askJob(job.name, "/history");
  const toReport = (id) => el("a", { href: link(job.name, "report", id) }, `${id}`);
  const notes = (release, index) =>
    el("span", { class: "row" }, index === 0 && badge("current", "good"), release.cause !== "spec" && badge(release.cause, "held"),
      release.barred && badge("blocked", "bad"), release.wrong && badge("wrong model", "bad"),
      !release.kept && badge("no longer kept", "quiet"));
  return [
    card("Releases", table(["Released", "Engine", "Build", "Commit", "Revision", ""],
      releases.map((release, index) => [time(release.created_at), code(release.engine), toReport(release.build),
        commit(release.commit), commit(release.revision), notes(release, index)]))),
    card("Builds", table(["Build", "Started", "State", "Commit", "Size", "KL", "Top-1", "Error"],
      builds.map((build) => [build.engine ? toReport(build.id) : `${build.id}`, time(build.started_at), badge(build.state),
        commit(build.commit), size(build.bytes), figure(build.kl_mean), percent(build.top1), build.error ?? ""]))),
  ];
}

async function logsView(job) {
  if (log.job !== job.name) Object.assign(log, { job: job.name, lines: [] });
  const after = () => log.lines.at(-1)?.id ?? 0;
  const { lines } = await askJob(job.name, `/logs?after=${after()}`);
  // Another refresh may have come between.
  if (log.job === job.name) log.lines = [...log.lines, ...lines.filter((line) => line.id > after())].slice(-KEPT_LINES);
  return card(null, el("pre", { id: "log", tabindex: 0 }, log.lines.map(({ at, line }) =>
    el("div", { class: line.startsWith("error:") ? "bad" : null }, el("span", { class: "quiet" }, `${time(at)}  `), line))));
}

/** Asks for what the view needs, and returns the function that draws it. */
async function jobPage(job, tab, detail) {
  const view = await { report: reportView, history: historyView, logs: logsView, chat: () => null }[tab](job, detail);
  return () => {
    if (chat.job !== job.name) openChat(job.name);
    const pane = byId("log");
    const isAtEnd = !pane || pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 4;
    show(byId("summary"), summary(job));
    show(byId("tabs"), Object.entries(TABS).map(([name, title]) =>
      el("a", { href: link(job.name, name), "aria-current": name === tab ? "page" : null }, title)));
    show(byId("view"), view);
    byId("chat").hidden = tab !== "chat";
    if (isAtEnd) byId("log")?.scrollTo(0, byId("log").scrollHeight);
  };
}
