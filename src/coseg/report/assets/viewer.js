// The full-screen image viewer, and the overlay controls.

const viewer = getElement("viewer");
// A { listId, index } entry for the image that was opened, then one for each neighbour that was opened from it.
// Each has its own browser history entry, so Back pops them and then closes the viewer.
let viewerStack = [];

// `listId` is "gallery", "uncertain", or the index of an image, which stands for that image's neighbours.
function getImageList(listId) {
  if (listId === "gallery") return gallery.matches;
  return listId === "uncertain" ? uncertainImages : (images[listId]?.neighbours ?? []).map((index) => images[index]);
}

const getEntryImage = (entry) => entry && getImageList(entry.listId)[entry.index];

function openViewer(listId, image) {
  setViewerStack([...viewerStack, { listId, index: getImageList(listId).indexOf(image) }]);
  history.pushState({ query: gallery.query, viewerStack }, "");
}

function navigateViewer(offset) {
  const { listId, index } = viewerStack.at(-1);
  if (!getImageList(listId)[index + offset]) return;
  setViewerStack([...viewerStack.slice(0, -1), { listId, index: index + offset }]);
  saveHistoryState();
}

// Show the last of `entries`, or close the viewer if there is none.
function setViewerStack(entries) {
  const previousRoot = viewerStack[0];
  viewerStack = entries.every(getEntryImage) ? entries : []; // a rerun may have changed the lists
  if (viewerStack.length) return renderViewer(viewerStack.at(-1), getEntryImage(viewerStack.at(-2)));
  viewer.close();
  // Deferred, or the browser's scroll restoration would override it.
  if (previousRoot?.listId === "gallery") setTimeout(() => gallery.focusTile(getEntryImage(previousRoot)));
}

// `parentImage` is the image whose neighbours are being shown, if any.
function renderViewer({ listId, index }, parentImage) {
  const imageList = getImageList(listId);
  const image = imageList[index];
  getElement("viewer-preview").replaceChildren(createImagePreview(image, "view"));
  getElement("viewer-position").textContent = `${parentImage ? "Neighbour " : ""}${index + 1} of ${imageList.length}`;
  Object.assign(getElement("viewer-back"), { hidden: !parentImage, textContent: parentImage ? `← Back to ${parentImage.path}` : "" });
  getElement("viewer-name").textContent = image.path;
  getElement("viewer-previous").disabled = index === 0;
  getElement("viewer-next").disabled = index === imageList.length - 1;
  getElement("viewer-legend").replaceChildren(...(image.counts ?? []).map(([classId, count]) => createLegendEntry(classId, count)));
  getElement("viewer-details").replaceChildren(
    ...listImageDetails(image).flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  );
  Object.assign(getElement("viewer-mask"), { hidden: !image.mask, href: image.mask ?? "" });

  const neighbourListId = images.indexOf(image);
  const neighbours = getImageList(neighbourListId);
  getElement("neighbours-title").hidden = !neighbours.length;
  getElement("neighbours").replaceChildren(...neighbours.map((neighbour) => createImageTile(neighbour, neighbourListId)));
  if (!viewer.open) viewer.showModal();
}

function createLegendEntry(classId, instanceCount) {
  const classInfo = classesById.get(classId);
  return createElement("div", {
    className: "class-entry",
    onpointerenter: () => highlightClass(getElement("viewer-preview"), classId),
    onpointerleave: () => highlightClass(getElement("viewer-preview")),
  }, createSwatch(classInfo), createSpan("name", classInfo.name), createSpan("muted", formatCount(instanceCount, "object")));
}

// Return the [name, value] pairs that apply to `image`.
function listImageDetails(image) {
  return [
    ["Status", image.status !== "ok" && [image.status, image.reason].filter(Boolean).join(": ")],
    ["Labelled", image.labelled && "yes"],
    ["Confidence", image.key && formatPercent(image.confidence)],
    ["Jaccard", image.jaccard?.toFixed(3)],
    ["Group", groups.length > 1 && image.group],
    ["Size", image.size?.join(" × ")],
  ].filter(([, value]) => value);
}

getElement("viewer-previous").onclick = () => navigateViewer(-1);
getElement("viewer-next").onclick = () => navigateViewer(1);
getElement("viewer-back").onclick = () => history.back();
getElement("viewer-close").onclick = () => viewer.close();
viewer.onclose = () => !viewer.open && viewerStack.length && history.go(-viewerStack.length);

// The gallery and the viewer each have a switch and a slider, which are synchronised.
const overlaySwitches = document.querySelectorAll(".overlay-switch");
const opacitySliders = document.querySelectorAll(".overlay-opacity");

function setOverlay(isVisible, opacityPercent = opacitySliders[0].value) {
  for (const checkbox of overlaySwitches) checkbox.checked = isVisible;
  for (const slider of opacitySliders) slider.value = opacityPercent;
  document.body.classList.toggle("overlay-hidden", !isVisible);
  document.body.style.setProperty("--fill-opacity", opacityPercent / 100);
}

for (const checkbox of overlaySwitches) checkbox.oninput = () => setOverlay(checkbox.checked);
for (const slider of opacitySliders) slider.oninput = () => setOverlay(true, slider.value);
setOverlay(true);

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("[type=search], select")) return;
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key.toLowerCase() === "o") {
    setOverlay(!overlaySwitches[0].checked);
  } else if (offset && viewer.open) {
    event.preventDefault(); // otherwise a focused slider would move too
    navigateViewer(offset);
  }
});
