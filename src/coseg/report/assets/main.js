// The report's entry point: the gallery, the images suggested for annotation, and the browser history.

const MAX_SUGGESTIONS = 6;
const countInstances = (image) => image.counts.reduce((sum, [, count]) => sum + count, 0);
const formatConfidenceNote = (image) => image.key && `confidence ${formatPercent(image.confidence)}`;
const formatCountNote = (image) => image.key && formatCount(countInstances(image), "object");
const formatJaccardNote = (image) => (image.jaccard == null ? "not scored" : `Jaccard ${image.jaccard.toFixed(2)}`);
const compareConfidence = makeComparator((image) => image.confidence);

const statusOptions = [
  ["with objects", (image) => image.status === "ok"],
  ...["empty", "noise", "skipped"].map((status) => [status, (image) => image.status === status]),
  ["labelled", (image) => image.labelled],
  ["not labelled", (image) => image.key && !image.labelled],
].filter(([, predicate]) => images.some(predicate));
const groups = [...new Set(images.map((image) => image.group))].sort();
const groupOptions = (groups.length > 1 ? groups : []).map((group) => [group || "(no group)", (image) => image.group === group]);

const gallery = new Gallery(getElement("gallery"), {
  filters: [
    {
      name: "Status",
      options: [["Any status"], ...statusOptions.map(([text, predicate]) => [`${text} (${images.filter(predicate).length})`, predicate])],
    },
    { name: "Group", options: [["All groups"], ...groupOptions] },
  ],
  sortOrders: [
    { text: "By name", formatNote: formatCountNote },
    { text: "Least certain first", compare: compareConfidence, formatNote: formatConfidenceNote },
    { text: "Most certain first", compare: makeComparator((image) => image.confidence && -image.confidence), formatNote: formatConfidenceNote },
    images.some((image) => image.jaccard != null) &&
      { text: "Lowest Jaccard first", compare: makeComparator((image) => image.jaccard), formatNote: formatJaccardNote },
  ].filter(Boolean),
  renderTile: (image, sortOrder) => createImageTile(image, "gallery", sortOrder.formatNote(image)),
  extraControls: [getElement("gallery-overlay")],
  onQueryChange: saveHistoryState,
});

for (const filterButton of document.querySelectorAll("[data-class-id], [data-status]")) {
  const { classId, status } = filterButton.dataset;
  filterButton.onclick = () => {
    const statusIndex = statusOptions.findIndex(([text]) => text === status) + 1; // option 0 is "Any status"
    gallery.updateQuery({ ...DEFAULT_QUERY, classId: Number(classId) || "", filterIndices: [statusIndex] });
    getElement("gallery").scrollIntoView();
  };
}

const uncertainImages = images.filter((image) => image.key && !image.labelled).sort(compareConfidence).slice(0, MAX_SUGGESTIONS);
getElement("suggestions").hidden = !uncertainImages.length;
getElement("uncertain-images").append(...uncertainImages.map((image) => {
  const tile = createImageTile(image, "uncertain");
  tile.querySelector(".caption").remove(); // the path goes outside the button, where its text can be selected
  return createElement("div", {}, tile, createElement("p", { className: "path" }, image.path), createSpan("muted", formatConfidenceNote(image)));
}));
getElement("copy-paths").onclick = async ({ target }) => {
  await navigator.clipboard.writeText(uncertainImages.map((image) => `${image.path}\n`).join(""));
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy the paths"), 2000);
};
getElement("copy-paths").hidden = !navigator.clipboard; // undefined on a page served over plain HTTP

// Each history entry holds the gallery's query and the viewer's stack.
function saveHistoryState() {
  history.replaceState({ query: gallery.query, viewerStack }, "");
}

addEventListener("popstate", ({ state }) => {
  if (!state?.query) return saveHistoryState(); // an anchor link creates an entry without state
  if (JSON.stringify(state.query) !== JSON.stringify(gallery.query)) gallery.applyQuery(state.query);
  setViewerStack(state.viewerStack);
});
gallery.setImages(images, classesById, history.state?.query);
setViewerStack(history.state?.viewerStack ?? []);
saveHistoryState();
