// The SVG overlay of instance contours, and its tooltip. Strokes are opaque, so they match the legend on any image.
// An instance is { label, score, rings }: its class id, its confidence, and its contours as flat [x, y, x, y, ...] arrays.

const REMOVED_CLASS = { name: "A class that was merged or dropped", colour: "#a0a3ad" };
const formatPathData = (instance) => instance.rings.map((ring) => `M${ring.join(" ")}Z`).join("");

// The half-pixel offset is needed because ring coordinates are pixel centres.
function createOverlay([width, height]) {
  return createSvgElement("svg", { class: "overlay", viewBox: `-.5 -.5 ${width} ${height}` });
}

// Replace the content of `layer`, and return a path for each of `instances`, with `instance` and `classInfo` properties.
// A dark halo under the strokes keeps them visible on an image of the class's colour.
function drawInstances(layer, instances, classesById) {
  const paths = instances.map((instance) => {
    const classInfo = classesById.get(instance.label) ?? REMOVED_CLASS;
    const path = createSvgElement("path", { class: "instance", d: formatPathData(instance), color: classInfo.colour });
    return Object.assign(path, { instance, classInfo });
  });
  const halos = paths.map((path) => createSvgElement("path", { class: "halo", d: path.getAttribute("d") }));
  layer.replaceChildren(...halos, ...paths);
  return paths;
}

// Dim the instances in `container` whose class is not `classId`. Without `classId`, dim none.
function highlightClass(container, classId) {
  for (const path of container.querySelectorAll(".instance")) {
    path.classList.toggle("dimmed", classId !== undefined && path.instance.label !== classId);
  }
}

const tooltip = createElement("div", { className: "tooltip", hidden: true });
document.addEventListener("pointermove", ({ target, clientX, clientY, buttons }) => {
  tooltip.hidden = !target.instance || buttons > 0;
  if (tooltip.hidden) return;
  const { instance, classInfo } = target;
  const scoreText = instance.score < 1 && formatPercent(instance.score);
  tooltip.replaceChildren(createSwatch(classInfo), createSpan("name", classInfo.name), createSpan("", scoreText));
  (target.closest("dialog") ?? document.body).append(tooltip); // a modal dialog is in the top layer, above any z-index
  tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
});
for (const eventType of ["pointerdown", "keydown", "scroll"]) {
  document.addEventListener(eventType, () => (tooltip.hidden = true), { capture: true });
}
