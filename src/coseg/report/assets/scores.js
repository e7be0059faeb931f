// The scores that `coseg evaluate` inserts into the page.

// The title and description of each metric, by its key in scores.json.
const METRICS = {
  jaccard: ["Jaccard", "Overlap of all that was found with all that is true, whatever the class"],
  precision: ["Precision", "Share of pixels rightly called object or background"],
  miou: ["Mean IoU", "Overlap of each true class with its foreground, averaged"],
  presence: ["Presence", "Share of photos rightly left empty or not"],
  box_iou: ["Box IoU", "Overlap of the boxes around each class in a photo"],
  ap50: ["AP50", "Average precision of the objects’ boxes, at half overlap"],
  mask_ap: ["Mask AP", "Average precision of the objects’ masks, as COCO scores it"],
  object_precision: ["Object precision", "Share of the found objects that are true, at half overlap of their boxes"],
  object_recall: ["Object recall", "Share of the true objects that were found"],
  f1: ["F1", "Balance of missed and false objects, at half overlap of their boxes"],
  count: ["Count", "Share of objects rightly counted, by photo and class"],
};

// The metrics that the truth defines for each class, as maps by true name.
const classMetrics = ["ap50", "mask_ap"].filter((key) => scores?.[key] != null).map((key) => new Map(scores[`class_${key}`]));

// Either `classInfo`, the predicted class, or `trueName` is undefined if the other has no match.
function createScoreRow(classInfo, trueName, iou) {
  const thumbnail = document.querySelector(`.class-card[data-class-id="${classInfo?.label}"] img`)?.cloneNode();
  const cells = [
    classInfo
      ? createSpan("class-entry", createSpan("example", thumbnail), createSwatch(classInfo), createSpan("name", classInfo.name))
      : createSpan("muted", "none"),
    trueName === undefined ? createSpan("muted", "none") : createSpan("name", trueName),
    iou != null && createProgressBar(iou, classInfo?.colour),
    iou?.toFixed(3) ?? "–",
    ...classMetrics.map((values) => values.get(trueName)?.toFixed(3) ?? "–"),
  ];
  return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell)));
}

if (scores) {
  getElement("scores").hidden = false;
  getElement("scores-note").textContent =
    `Measured against the truth on ${formatCount(scores.photos, "photo")} that the run had no labels or examples for. Each goes from 0 to 1, and 1 is best.`;
  for (const [key, [title, description]] of Object.entries(METRICS)) {
    if (scores[key] == null) continue;
    const value = createElement("b", {}, scores[key].toFixed(3));
    getElement("score-metrics").append(createSpan("card metric", title, value, createSpan("muted", description)));
  }

  // Rows are in the order of the predicted classes. A true class need not be matched with the one of the same name.
  const predictedNames = new Map(scores.matched); // by true name
  const predictedRows = [...classesById.values()].flatMap((classInfo) => {
    const matches = scores.classes.filter(([trueName]) => predictedNames.get(trueName) === classInfo.name);
    return matches.length ? matches.map(([trueName, iou]) => createScoreRow(classInfo, trueName, iou)) : [createScoreRow(classInfo)];
  });
  const unmatchedRows = scores.classes
    .filter(([trueName]) => predictedNames.get(trueName) == null)
    .map(([trueName, iou]) => createScoreRow(undefined, trueName, iou));
  getElement("class-scores").append(...predictedRows, ...unmatchedRows);
  for (const heading of document.querySelectorAll("#class-panel [data-metric]")) {
    if (scores[heading.dataset.metric] == null) heading.remove();
  }
  getElement("class-panel").hidden = scores.miou == null && !classMetrics.length && scores.classes.every(([trueName]) => predictedNames.get(trueName) === trueName);
  getElement("class-panel").classList.toggle("boxes-only", scores.miou == null);

  const jaccardByPath = new Map(scores.per_photo);
  for (const image of images) image.jaccard = jaccardByPath.get(image.path);
}
