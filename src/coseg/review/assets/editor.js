// The image under review: its instances, the selection, the active class, and navigation through the review queue.

const BADGE_BY_STATE = { draft: "edited", accepted: "accepted" };
const MIN_UNCORRECTED_STREAK = 3; // images without corrections, after which the page suggests finishing
const viewport = new ImageViewport(getElement("viewport"), () => (getElement("zoom").textContent = `Fit · ${formatPercent(viewport.scale)}`));
const editor = {
  image: null, // has no `objects` while its instances are loading
  selectedId: null, // an instance id
  lastId: null, // the id of the instance that was last added or selected
  activeClassId: null, // the class of new instances
  visitedKeys: [], // the images shown before this one, as a stack
  skippedKeys: new Set(),
};

const findInstance = (id) => editor.image?.objects?.find((instance) => instance.id === id);

// Show `image`, or the empty-queue message if it is null. With `isGoingBack`, the previous image is not added to `visitedKeys`.
function showImage(image, { isGoingBack = false } = {}) {
  const previousImage = editor.image;
  editor.image = image;
  if (image?.key !== previousImage?.key) {
    if (previousImage && !isGoingBack) editor.visitedKeys.push(previousImage.key);
    if (image) viewport.setImage(image);
  }
  getElement("review-view").classList.toggle("no-image", !image);
  getElement("queue-empty").hidden = Boolean(image);
  viewport.root.classList.toggle("loading", Boolean(image && !image.objects));
  getElement("image-name").textContent = getElement("image-name").title = image?.path ?? "";
  const badge = BADGE_BY_STATE[image?.state];
  Object.assign(getElement("image-state"), { textContent: badge, className: `badge ${badge}`, hidden: !badge });
  getElement("accept-text").textContent = image?.state === "accepted" ? "Next photo" : "Accept";
  viewport.setInstances(image?.objects ?? []);
  selectInstance(findInstance(editor.selectedId));
  updateUrl();
}

// Without `instance`, clear the selection.
function selectInstance(instance) {
  editor.selectedId = instance?.id ?? null;
  editor.lastId = instance?.id ?? editor.lastId;
  viewport.setSelection(instance);
  renderClassList();
  updateCommandButtons();
}

// Select the instance that is `offset` positions from `editor.lastId`, in raster order of the boxes.
function moveSelection(offset) {
  const instances = editor.image.objects.toSorted((a, b) => a.box[1] - b.box[1] || a.box[0] - b.box[0]);
  const index = instances.indexOf(findInstance(editor.lastId));
  selectInstance(instances.at(index < 0 ? Math.min(offset, 0) : (index + offset) % instances.length));
  viewport.revealBox(findInstance(editor.selectedId).box);
}

function renderClassList() {
  if (!classesById.has(editor.activeClassId)) editor.activeClassId = reviewState.classes[0]?.label;
  const selectedInstance = findInstance(editor.selectedId);
  const currentClassId = selectedInstance?.label ?? editor.activeClassId;
  getElement("class-list-title").textContent = selectedInstance ? "Class of the selected object" : "Class of new objects";
  getElement("class-list").replaceChildren(...reviewState.classes.map((classInfo, index) => {
    const instanceCount = editor.image?.objects?.filter(({ label }) => label === classInfo.label).length;
    const countLabel = createSpan("muted", instanceCount && `×${instanceCount}`);
    const keyLabel = createElement("kbd", {}, index < 10 && `${(index + 1) % 10}`);
    return createElement("button", {
      className: "option",
      ariaPressed: classInfo.label === currentClassId,
      onclick: () => applyClass(classInfo.label),
      onpointerenter: () => instanceCount && highlightClass(viewport.instanceLayer, classInfo.label),
      onpointerleave: () => highlightClass(viewport.instanceLayer),
    }, createSwatch(classInfo), createSpan("name", classInfo.name), countLabel, keyLabel);
  }));
  viewport.root.style.setProperty("--colour", classesById.get(currentClassId)?.colour);
}

// Assign `classId` to the selected instance or, with no selection, make it the active class.
// The selection is then cleared, so that the next class change cannot relabel that instance by mistake.
function applyClass(classId) {
  if (editor.selectedId === null) editor.activeClassId = classId;
  else editImage("relabel", { id: editor.selectedId, name: classId });
  selectInstance();
}

// Queue the action `method` on the current image. `onSuccess` receives the instance that the action returned, if any.
function editImage(method, parameters, onSuccess = () => {}) {
  const { key } = editor.image;
  return enqueueTask(async () => {
    const { photo: image, made: instanceId } = await sendAction(method, { photo: key, ...parameters });
    if (editor.image?.key !== key) return;
    showImage(image);
    onSuccess(findInstance(instanceId));
  });
}

// `summary` needs only a `key`. If it has a `size`, the image is shown while its instances load.
async function openImage(summary, options) {
  if (summary.size && summary.key !== editor.image?.key) showImage(summary, options);
  showImage(await fetchJson(`photos/${summary.key}`), options);
}

// Skipped images return to the queue when it has no others.
async function openNextImage() {
  const fetchQueue = async () => (await fetchJson("queue", { keys: [...editor.skippedKeys] })).photos;
  let [nextImage, imageToPrefetch] = await fetchQueue();
  if (!nextImage && editor.skippedKeys.size) {
    editor.skippedKeys.clear();
    [nextImage, imageToPrefetch] = await fetchQueue();
  }
  if (!nextImage) return showImage(null);
  await openImage(nextImage);
  if (imageToPrefetch) new Image().src = `photos/${imageToPrefetch.key}/view.jpg`;
}

// Queue `beforeAdvance(image)`, then open the next image. Both are skipped if another image is open by then,
// so a double key press cannot accept an image that the user has not seen.
function advanceQueue(beforeAdvance) {
  const { key } = editor.image;
  enqueueTask(async () => {
    if (editor.image?.key !== key) return;
    await beforeAdvance(editor.image);
    await openNextImage();
  });
}

function acceptImage() {
  advanceQueue(async ({ key, state, objects: instances }) => {
    if (state !== "accepted") await sendAction("accept", { photo: key, ids: instances.map(({ id }) => id) });
  });
}

function skipImage() {
  advanceQueue(({ key }) => editor.skippedKeys.add(key));
}

function openPreviousImage() {
  enqueueTask(() => editor.visitedKeys.length && openImage({ key: editor.visitedKeys.pop() }, { isGoingBack: true }));
}

// `method` is "undo" or "redo". If it changes an image, that image is shown.
function stepHistory(method) {
  enqueueTask(async () => {
    if (!reviewState[`can_${method}`]) return;
    const { photo: image } = await sendAction(method);
    if (image) {
      showView("review");
      return showImage(image);
    }
    showToast(`${method === "undo" ? "Undid" : "Redid"} a change to the classes`);
    await loadCurrentView();
  });
}

function renderCorrectionStats({ recent: correctionCounts, learns: isLearningEnabled }) {
  const maxCount = Math.max(...correctionCounts, 1);
  getElement("correction-chart").replaceChildren(...correctionCounts.map((count) =>
    createSpan("", `${count}`, createElement("i", { className: count ? "" : "zero", style: `height: ${3 + (25 * count) / maxCount}px` }))));
  const uncorrectedStreak = correctionCounts.length - 1 - correctionCounts.findLastIndex((count) => count > 0);
  getElement("correction-hint").textContent =
    uncorrectedStreak >= MIN_UNCORRECTED_STREAK ? `The last ${uncorrectedStreak} needed none, so this may be a good time to finish.`
    : isLearningEnabled ? "Each photo that you accept teaches the rest. Finish when few corrections are left."
    : "This run does not learn from corrections, so each changes only its own photo.";
}
