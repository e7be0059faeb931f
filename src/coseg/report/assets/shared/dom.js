// DOM and formatting helpers for the report and the review. File and class names enter a page only as text nodes.

const getElement = (id) => document.getElementById(id);
const formatPercent = (fraction) => (fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Falsy `children` are omitted.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createSpan(className, ...children) {
  return createElement("span", { className }, ...children);
}

// A `classInfo` is { label, name, colour }, where `label` is the class id.
function createSwatch(classInfo) {
  return createElement("i", { className: "swatch", title: classInfo.name, style: `--colour: ${classInfo.colour}` });
}

function createProgressBar(fraction, colour = "var(--accent)") {
  return createSpan("progress-bar", createElement("i", { style: `width: ${100 * fraction}%; --colour: ${colour}` }));
}
