// A paginated gallery with a legend and filters. Only the current page's tiles are in the DOM, so large sets stay fast.

const PAGE_SIZE = 60;
// `filterIndices` and `sortIndex` are the selected options of the menus. An empty `classId` matches every class.
const DEFAULT_QUERY = { classId: "", filterIndices: [], sortIndex: 0, searchText: "", pageIndex: 0 };

// Sort by ascending `getKey(item)`. Items without a key come last.
const makeComparator = (getKey) => (a, b) => (getKey(a) ?? Number.MAX_VALUE) - (getKey(b) ?? Number.MAX_VALUE);
const normaliseText = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

// Calls `loadContent()` on an observed element once, when it comes near the viewport.
const lazyLoader = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    lazyLoader.unobserve(target);
    target.loadContent();
  }
}, { rootMargin: "300px" });

// Create an image with an overlay. `size` is the full-size [width, height]; the async `getInstances` is called lazily.
function createPreview(url, size, getInstances, classesById) {
  const overlay = createOverlay(size);
  const preview = createSpan("preview", createElement("img", { loading: "lazy", alt: "", src: url }), overlay);
  preview.loadContent = async () => drawInstances(overlay, await getInstances(), classesById);
  lazyLoader.observe(preview);
  return preview;
}

function createTile(image, { preview, badges = [], note, onclick }) {
  preview.append(createSpan("badges", ...badges.map((text) => text && createSpan(`badge ${text}`, text))));
  const caption = createSpan("caption", createSpan("name", image.path.split("/").pop()), note && createSpan("muted", note));
  caption.title = image.path;
  return createElement("button", { className: "tile", ariaLabel: image.path, onclick }, preview, caption);
}

function createMenu(ariaLabel, optionTexts, oninput) {
  const options = optionTexts.map((text) => new Option(text));
  return createElement("select", { ariaLabel, oninput, autocomplete: "off", hidden: options.length < 2 }, ...options);
}

class Gallery {
  // filters: a menu for each { name, options }, where an option is [text, predicate], and no predicate matches all.
  // sortOrders: { text, compare } for each entry of the sort menu; without `compare`, the input order is kept.
  // renderTile(image, sortOrder) returns a tile. onQueryChange() is called after each `updateQuery`.
  constructor(root, { filters, sortOrders, renderTile, extraControls = [], onQueryChange = () => {} }) {
    Object.assign(this, { root, filters, sortOrders, renderTile, onQueryChange, images: [], matches: [], query: DEFAULT_QUERY });
    const applyFilters = () => this.updateQuery({ filterIndices: this.filterMenus.map((menu) => menu.selectedIndex) });
    const applySortOrder = () => this.updateQuery({ sortIndex: this.sortMenu.selectedIndex });
    this.filterMenus = filters.map(({ name, options }) => createMenu(name, options.map(([text]) => text), applyFilters));
    this.sortMenu = createMenu("Order", sortOrders.map(({ text }) => text), applySortOrder);
    this.searchInput = createElement("input", {
      type: "search", placeholder: "Find a photo", ariaLabel: "Find a photo", autocomplete: "off",
      oninput: () => this.updateQuery({ searchText: this.searchInput.value }),
    });
    this.countLabel = createElement("span", { className: "count muted", role: "status" });
    this.legend = createElement("div", { className: "legend", role: "group", ariaLabel: "Classes" });
    this.tiles = createElement("div", { className: "tiles" });
    this.emptyState = createElement("p", { className: "empty-state muted" }, "No photo matches these filters.");
    this.pagination = createElement("div", { className: "pagination" });
    const toolbar = createElement("div", { className: "toolbar" },
      this.searchInput, ...this.filterMenus, this.sortMenu, this.countLabel, ...extraControls, this.legend);
    root.append(toolbar, this.tiles, this.emptyState, this.pagination);
  }

  // Each of `images` has a `path`, and its class ids in `labels`.
  setImages(images, classesById, query = this.query) {
    this.images = images;
    this.chipsByClassId = new Map([...classesById].map(([classId, classInfo]) => [classId, createElement("button", {
      className: "chip",
      onclick: () => this.updateQuery({ classId: this.query.classId === classId ? "" : classId }),
      onpointerenter: () => highlightClass(this.tiles, classId),
      onpointerleave: () => highlightClass(this.tiles),
    }, createSwatch(classInfo), createSpan("name", classInfo.name))]));
    this.legend.replaceChildren(...this.chipsByClassId.values());
    this.applyQuery(this.chipsByClassId.has(query.classId) ? query : { ...query, classId: "" });
  }

  // Merge `changes` into the query, and return to the first page unless they include `pageIndex`.
  updateQuery(changes) {
    this.applyQuery({ ...this.query, pageIndex: 0, ...changes });
    if (this.root.getBoundingClientRect().top < 0) this.root.scrollIntoView();
    this.onQueryChange();
  }

  // The controls are set from the query, so they never show a filter that is not applied.
  applyQuery({ classId, filterIndices, sortIndex, searchText, pageIndex }) {
    this.filterMenus.forEach((menu, index) => (menu.selectedIndex = menu.options[filterIndices[index]] ? filterIndices[index] : 0));
    this.sortMenu.selectedIndex = sortIndex = this.sortOrders[sortIndex] ? sortIndex : 0;
    if (this.searchInput.value !== searchText) this.searchInput.value = searchText;
    for (const [chipClassId, chip] of this.chipsByClassId) chip.ariaPressed = chipClassId === classId;

    const predicates = this.filters.map(({ options }, index) => options[this.filterMenus[index].selectedIndex][1] ?? (() => true));
    const searchTerms = normaliseText(searchText).split(/\s+/).filter(Boolean);
    this.matches = this.images
      .filter((image) => !classId || image.labels?.includes(classId))
      .filter((image) => predicates.every((predicate) => predicate(image)))
      .filter((image) => searchTerms.every((term) => (image.normalisedPath ??= normaliseText(image.path)).includes(term)))
      .sort(this.sortOrders[sortIndex].compare ?? (() => 0));
    const pageCount = Math.ceil(this.matches.length / PAGE_SIZE);
    pageIndex = Math.max(Math.min(pageIndex, pageCount - 1), 0);
    this.query = { classId, filterIndices, sortIndex, searchText, pageIndex };
    this.renderPage(pageCount);
  }

  renderPage(pageCount) {
    const { pageIndex, sortIndex } = this.query;
    const countPrefix = this.matches.length < this.images.length ? `${this.matches.length.toLocaleString("en")} of ` : "";
    this.countLabel.textContent = countPrefix + formatCount(this.images.length, "photo");
    this.emptyState.hidden = pageCount > 0;
    for (const preview of this.tiles.querySelectorAll(".preview")) lazyLoader.unobserve(preview);
    const pageImages = this.matches.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
    this.tiles.replaceChildren(...pageImages.map((image) => this.renderTile(image, this.sortOrders[sortIndex])));
    const createPageButton = (text, targetIndex) => createElement("button", {
      className: "button",
      disabled: targetIndex < 0 || targetIndex >= pageCount,
      onclick: () => this.updateQuery({ pageIndex: targetIndex }),
    }, text);
    this.pagination.replaceChildren(
      createPageButton("← Previous", pageIndex - 1),
      createSpan("muted", `Page ${pageIndex + 1} of ${pageCount}`),
      createPageButton("Next →", pageIndex + 1));
    this.pagination.hidden = pageCount < 2;
  }

  // Go to the page that contains `image`, and focus its tile. Does nothing if `image` is filtered out.
  focusTile(image) {
    const index = this.matches.indexOf(image);
    if (index < 0) return;
    const pageIndex = Math.floor(index / PAGE_SIZE);
    if (pageIndex !== this.query.pageIndex) this.updateQuery({ pageIndex });
    this.tiles.children[index % PAGE_SIZE].focus();
  }
}
