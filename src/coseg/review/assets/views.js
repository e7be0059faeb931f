// The three views, routing by URL fragment, and the header.

const VIEWS = ["classes", "review", "photos"];
let currentView = null;
let galleryFocusKey = null; // the image that was opened from the gallery, whose tile gets the focus on return
const dismissedWarnings = new Set();

const makeStatePredicate = (state) => (image) => image.state === state;
const gallery = new Gallery(getElement("gallery"), {
  filters: [{
    name: "Status",
    options: [
      ["Any status"],
      ["not accepted", (image) => image.state !== "accepted"],
      ["edited", makeStatePredicate("draft")],
      ["accepted", makeStatePredicate("accepted")],
      ["empty", (image) => !image.count],
    ],
  }],
  sortOrders: [
    { text: "By name", formatNote: (image) => formatCount(image.count, "object") },
    {
      text: "Least certain first",
      compare: makeComparator((image) => image.confidence),
      formatNote: (image) => `confidence ${formatPercent(image.confidence)}`,
    },
  ],
  renderTile(image, sortOrder) {
    const fetchInstances = () => fetchJson(`photos/${image.key}/glance`).then((response) => response.objects, () => []);
    return createTile(image, {
      preview: createPreview(`photos/${image.key}/thumb.jpg`, image.size, fetchInstances, classesById),
      badges: [BADGE_BY_STATE[image.state]],
      note: sortOrder.formatNote(image),
      onclick: () => navigateToImage(image),
    });
  },
});

// Merge `changes` into `reviewState`, and render everything that depends on it.
function updateState(changes) {
  reviewState = { ...reviewState, ...changes };
  if (isReviewLocked()) return void pollSaveProgress();
  const { title, classes, accepted: acceptedCount, total: imageCount, notices: warnings } = reviewState;
  classesById = new Map(classes.map((classInfo) => [classInfo.label, classInfo]));
  document.title = `${title} · review · coseg`;
  getElement("title").textContent = title;
  getElement("progress").replaceChildren(
    createSpan("", createElement("b", {}, acceptedCount.toLocaleString("en")), ` of ${imageCount.toLocaleString("en")} accepted`),
    createProgressBar(acceptedCount / imageCount));
  getElement("warnings").replaceChildren(...warnings.filter((text) => !dismissedWarnings.has(text)).map(createWarningBanner));
  renderCorrectionStats(reviewState);
  renderClassList();
  updateCommandButtons();
}

function createWarningBanner(text) {
  const dismissWarning = () => dismissedWarnings.add(text) && updateState({});
  return createElement("p", {}, text, createElement("button", { className: "text-button", onclick: dismissWarning }, "Dismiss"));
}

// Write the view and the image key to the URL fragment, so that a reload restores them.
function updateUrl(addHistoryEntry = false) {
  const imageSuffix = currentView === "review" && editor.image ? `/${editor.image.key}` : "";
  history[addHistoryEntry ? "pushState" : "replaceState"](null, "", `#${currentView}${imageSuffix}`);
}

function showView(view, addHistoryEntry = true) {
  const hasChanged = view !== currentView;
  currentView = view;
  for (const name of VIEWS) getElement(`${name}-view`).hidden = name !== view;
  if (hasChanged && addHistoryEntry) updateUrl(true);
  updateCommandButtons();
}

async function loadGalleryView() {
  const { photos: images } = await fetchJson("photos");
  gallery.setImages(images, classesById);
  gallery.focusTile(images.find(({ key }) => key === galleryFocusKey));
  galleryFocusKey = null;
}

async function loadCurrentView() {
  if (currentView === "classes") return loadClassesView();
  if (currentView === "photos") return loadGalleryView();
  // A run may have removed the current image.
  return editor.image ? openImage(editor.image).catch(openNextImage) : openNextImage();
}

function navigateToView(view) {
  enqueueTask(() => {
    showView(view);
    return loadCurrentView();
  });
}

function navigateToImage(image) {
  if (currentView === "photos") galleryFocusKey = image.key;
  enqueueTask(() => {
    showView("review");
    return openImage(image);
  });
}

async function refreshPage() {
  updateState(await fetchJson("state"));
  if (isReviewLocked()) return;
  await (currentView ? loadCurrentView() : loadViewFromUrl());
}

function loadViewFromUrl() {
  const [view, key] = location.hash.slice(1).split("/");
  const defaultView = reviewState.accepted || reviewState.unsaved ? "review" : "classes";
  showView(VIEWS.includes(view) ? view : defaultView, false);
  return currentView === "review" && /^\w+$/.test(key ?? "") ? openImage({ key }).catch(openNextImage) : loadCurrentView();
}

addEventListener("popstate", () => enqueueTask(loadViewFromUrl));
// Another tab may have changed the state while this one was hidden.
document.addEventListener("visibilitychange", () => document.hidden || enqueueTask(refreshPage));
addEventListener("DOMContentLoaded", () => enqueueTask(refreshPage));
