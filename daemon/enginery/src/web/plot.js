// A figure across builds, the oldest on the left.

const FRAME = { width: 520, height: 190, left: 90, right: 20, top: 12, bottom: 28 };

/** KL spans orders of magnitude between precisions, so its axis is logarithmic. */
function logAxis(values) {
  const power = (value) => Math.log10(Math.max(value, 1e-16));
  const low = Math.floor(Math.min(...values.map(power)));
  const high = Math.max(Math.ceil(Math.max(...values.map(power))), low + 1);
  const step = Math.ceil((high - low) / 4);
  const steps = Math.ceil((high - low) / step);
  const ticks = Array.from({ length: steps + 1 }, (_, index) => 10 ** (low + index * step));
  return { ticks, share: (value) => (power(value) - low) / (steps * step) };
}

function sizeAxis(values) {
  const most = Math.max(...values);
  const step = 2 ** Math.ceil(Math.log2(most / 4));
  const steps = Math.ceil(most / step);
  return { ticks: Array.from({ length: steps + 1 }, (_, index) => index * step), share: (value) => value / (steps * step) };
}

function plot(title, builds, valueOf, axisOf, label, linkTo, current) {
  const { width, height, left, right, top, bottom } = FRAME;
  const points = builds.map((build, index) => ({ build, index, value: valueOf(build) })).filter(({ value }) => value != null);
  if (!points.length) return null;
  const axis = axisOf(points.map(({ value }) => value));
  const x = (index) => left + ((index + 0.5) / builds.length) * (width - left - right);
  const y = (value) => height - bottom - axis.share(value) * (height - top - bottom);
  const every = Math.ceil(builds.length / 10);
  const dot = ({ build, index, value }) =>
    shape("a", { href: linkTo(build) },
      shape("circle", { cx: x(index), cy: y(value), r: 5, class: build.id === current ? "current" : build.state }),
      shape("title", {}, `build ${build.id}, ${build.weights}, ${build.state}: ${label(value)}`));
  return el("div", {}, el("div", { class: "quiet" }, title),
    shape("svg", { viewBox: `0 0 ${width} ${height}`, "aria-label": title },
      axis.ticks.map((tick) => [
        shape("line", { x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
        shape("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, label(tick)),
      ]),
      builds.map((build, index) => index % every === 0 && shape("text", { x: x(index), y: height - 8, "text-anchor": "middle" }, `${build.id}`)),
      shape("polyline", { points: points.map(({ index, value }) => `${x(index)},${y(value)}`).join(" ") }),
      points.map(dot)));
}

function plots(past, linkTo) {
  const builds = past.builds.filter((build) => build.engine).reverse();
  const current = past.releases[0]?.build;
  return card("Across builds",
    el("div", { class: "plots" },
      plot("Mean KL from the original, in nats", builds, (build) => build.kl_mean, logAxis, figure, linkTo, current),
      plot("Size of the weights", builds, (build) => build.bytes, sizeAxis, size, linkTo, current)),
    el("p", { class: "quiet" },
      el("span", { class: "running" }, "● released now"), " · ", el("span", { class: "passed" }, "● passed"), " · ",
      el("span", { class: "failed" }, "○ refused"), " · a point opens its build's report"));
}
