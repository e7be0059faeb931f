// A zoomable, pannable image with its instance overlay. Points are [x, y] in pixels of the full-size image.

const MAX_SCALE = 40; // screen pixels per image pixel
const MIN_PIXELATED_SCALE = 8;
const FIT_MARGIN_PIXELS = 16;
const IDLE_DELAY_MS = 120;
const MAX_LABEL_COUNT = 80;
const MIN_LABELLED_SIDE_PIXELS = 30; // on screen; a text label would cover a smaller instance
const LABEL_HEIGHT_PIXELS = 16;
const MAX_VERTICES_PER_FRAME = 5000; // more take too long to redraw on every frame

// Return the contour vertex of an instance that is nearest to the top centre of its box.
function findLabelAnchor({ rings, box: [left, top, width] }) {
  const computeDistance = ([x, y]) => Math.abs(x - left - width / 2) + 1.5 * (y - top);
  const vertices = rings.flatMap((ring) => ring.flatMap((x, index) => (index % 2 ? [] : [[x, ring[index + 1]]])));
  return vertices.reduce((nearest, vertex) => (computeDistance(vertex) < computeDistance(nearest) ? vertex : nearest));
}

// `left` and `top` are the image coordinates of the top left corner of `root`. `onTransform()` is called after each pan or zoom.
class ImageViewport {
  constructor(root, onTransform) {
    Object.assign(this, { root, onTransform, image: null, instancePaths: [], scale: 1, left: 0, top: 0, isFitted: true });
    this.imageLayer = createElement("div", { className: "image-layer" });
    const transform = "translate(.5 .5)"; // ring coordinates are pixel centres
    this.instanceLayer = createSvgElement("g", { class: "instance-layer", transform });
    this.selectionLayer = createSvgElement("g", { class: "selection-layer", transform });
    this.gestureLayer = createSvgElement("g", { class: "gesture-layer" });
    this.overlay = createSvgElement("svg", { class: "overlay" }, this.instanceLayer, this.selectionLayer, this.gestureLayer);
    this.labelLayer = createElement("div", { className: "label-layer" });
    root.append(this.imageLayer, this.overlay, this.labelLayer);
    new ResizeObserver(() => (this.isFitted ? this.fitImage() : this.applyTransform())).observe(root);
    root.addEventListener("wheel", (event) => {
      event.preventDefault();
      const deltaPixels = event.deltaY * (event.deltaMode ? 30 : 1);
      // A trackpad pinch arrives as wheel events with small deltas and `ctrlKey`.
      this.zoomBy(Math.exp(-Math.max(-60, Math.min(deltaPixels, 60)) / (event.ctrlKey ? 100 : 300)), this.getImagePoint(event));
    }, { passive: false });
  }

  setImage(image) {
    this.image = image;
    this.imageLayer.replaceChildren(this.createImageElement(`photos/${image.key}/view.jpg`, [0, 0, ...image.size]));
    this.gestureLayer.replaceChildren();
    this.fitImage();
  }

  setInstances(instances) {
    this.instancePaths = drawInstances(this.instanceLayer, instances, classesById);
    const vertexCount = instances.flatMap(({ rings }) => rings).reduce((sum, ring) => sum + ring.length / 2, 0);
    this.isRedrawSlow = vertexCount > MAX_VERTICES_PER_FRAME;
    this.renderLabels();
  }

  // The selection is two paths: a white stroke, and a narrower one in the class's colour.
  setSelection(instance) {
    this.selectionLayer.replaceChildren(...(instance ? [1, 2] : []).map(() => createSvgElement("path", { d: formatPathData(instance) })));
  }

  getImagePoint({ clientX, clientY }) {
    const rootRect = this.root.getBoundingClientRect();
    return [this.left + (clientX - rootRect.left) / this.scale, this.top + (clientY - rootRect.top) / this.scale];
  }

  findInstanceAt([x, y]) {
    return this.instancePaths.find((path) => path.isPointInFill(new DOMPoint(x - 0.5, y - 0.5)))?.instance;
  }

  // [width, height] in image pixels.
  get visibleSize() {
    return [this.root.clientWidth / this.scale, this.root.clientHeight / this.scale];
  }

  get fitScale() {
    const [width, height] = this.image.size;
    const margins = 2 * FIT_MARGIN_PIXELS;
    return Math.min((this.root.clientWidth - margins) / width, (this.root.clientHeight - margins) / height, MAX_SCALE);
  }

  fitImage() {
    if (!this.image || !this.root.clientWidth) return;
    this.scale = this.fitScale;
    [this.left, this.top] = this.visibleSize.map((length, axis) => (this.image.size[axis] - length) / 2);
    this.isFitted = true;
    this.applyTransform();
  }

  centreOnPoint([x, y]) {
    const [width, height] = this.visibleSize;
    this.setOrigin(x - width / 2, y - height / 2);
  }

  // Centre the box, unless all of it is already visible.
  revealBox([x, y, width, height]) {
    const [visibleWidth, visibleHeight] = this.visibleSize;
    const isVisible = x >= this.left && y >= this.top && x + width <= this.left + visibleWidth && y + height <= this.top + visibleHeight;
    if (!isVisible) this.centreOnPoint([x + width / 2, y + height / 2]);
  }

  // Multiply the scale by `factor` about the point [x, y], by default the centre of the viewport.
  zoomBy(factor, [x, y] = [this.left + this.visibleSize[0] / 2, this.top + this.visibleSize[1] / 2]) {
    if (!this.image) return;
    const scale = Math.min(this.scale * factor, MAX_SCALE);
    if (scale <= this.fitScale) return this.fitImage();
    const ratio = this.scale / scale;
    this.scale = scale;
    this.setOrigin(x - (x - this.left) * ratio, y - (y - this.top) * ratio);
  }

  // `dx` and `dy` are in screen pixels.
  panBy(dx, dy) {
    if (this.image) this.setOrigin(this.left + dx / this.scale, this.top + dy / this.scale);
  }

  // Set `left` and `top`, clamped so that the centre of the viewport stays inside the image.
  setOrigin(...origin) {
    [this.left, this.top] = this.visibleSize.map((length, axis) =>
      Math.max(-length / 2, Math.min(origin[axis], this.image.size[axis] - length / 2)));
    this.isFitted = false;
    this.applyTransform();
  }

  applyTransform() {
    if (!this.image || !this.root.clientWidth) return;
    if (this.isRedrawSlow && !this.isFitted) this.transformOverlay();
    else this.redrawOverlay();
    this.root.classList.toggle("pixelated", this.scale >= MIN_PIXELATED_SCALE);
    for (const element of this.imageLayer.children) this.positionImageElement(element);
    this.renderLabels();
    this.onTransform();
    clearTimeout(this.idleTimer);
    this.idleTimer = setTimeout(() => this.handleIdle(), this.isRedrawSlow ? 3 * IDLE_DELAY_MS : IDLE_DELAY_MS);
  }

  handleIdle() {
    if (!this.root.clientWidth) return;
    this.redrawOverlay();
    this.loadVisibleCrop();
  }

  redrawOverlay() {
    this.lastRedraw = { left: this.left, top: this.top, scale: this.scale };
    this.overlay.setAttribute("viewBox", [this.left, this.top, ...this.visibleSize].join(" "));
    this.overlay.style.transform = "";
  }

  // Move the already rasterised overlay with a CSS transform, until `handleIdle` redraws it.
  transformOverlay() {
    const [dx, dy] = ["left", "top"].map((side) => (this.lastRedraw[side] - this[side]) * this.scale);
    this.overlay.style.transform = `translate(${dx}px, ${dy}px) scale(${this.scale / this.lastRedraw.scale})`;
  }

  // `boxXyxy` is the region of the full-size image that `src` shows.
  createImageElement(src, boxXyxy) {
    const element = createElement("img", { src, boxXyxy, alt: "", draggable: false });
    this.positionImageElement(element);
    return element;
  }

  positionImageElement({ style, boxXyxy: [left, top, right, bottom] }) {
    const lengths = { left: left - this.left, top: top - this.top, width: right - left, height: bottom - top };
    for (const [property, length] of Object.entries(lengths)) style[property] = `${length * this.scale}px`;
  }

  // Load the visible region at the screen's resolution, and show it over the low-resolution preview.
  async loadVisibleCrop() {
    const { key, size } = this.image;
    const origin = [this.left, this.top];
    const boxXyxy = [
      ...origin.map((start) => Math.max(Math.floor(start), 0)),
      ...origin.map((start, axis) => Math.min(Math.ceil(start + this.visibleSize[axis]), size[axis])),
    ];
    const scale = Math.min(this.scale * devicePixelRatio, 1).toFixed(4);
    const crop = (this.pendingCrop = this.createImageElement(`photos/${key}/${boxXyxy.join("/")}/${scale}.jpg`, boxXyxy));
    const isLoaded = await crop.decode().then(() => true, () => false);
    if (!isLoaded || crop !== this.pendingCrop || key !== this.image.key) return;
    this.positionImageElement(crop);
    this.imageLayer.replaceChildren(this.imageLayer.firstChild, crop);
  }

  // Show the class name over each visible instance, unless it is small or its label would overlap an earlier one.
  renderLabels() {
    const labels = [];
    for (const { instance, classInfo } of classesById.size > 1 ? this.instancePaths : []) {
      const [, top, width, height] = instance.box;
      if (Math.max(width, height) * this.scale < MIN_LABELLED_SIDE_PIXELS) continue;
      instance.labelAnchor ??= findLabelAnchor(instance);
      const x = (instance.labelAnchor[0] - this.left) * this.scale;
      const y = Math.max((instance.labelAnchor[1] - this.top) * this.scale, LABEL_HEIGHT_PIXELS);
      const halfWidth = Math.min(3.3 * classInfo.name.length + 8, 70); // estimated from the character count
      const isVisible = x > 0 && x < this.root.clientWidth && y < this.root.clientHeight && top + height > this.top;
      if (!isVisible || labels.length === MAX_LABEL_COUNT) continue;
      if (labels.some((label) => Math.abs(label.x - x) < label.halfWidth + halfWidth && Math.abs(label.y - y) < LABEL_HEIGHT_PIXELS)) continue;
      labels.push({ x, y, halfWidth, classInfo });
    }
    this.labelLayer.replaceChildren(...labels.map(({ x, y, classInfo }) =>
      createElement("span", { className: "name", style: `left: ${x}px; top: ${y}px; --colour: ${classInfo.colour}` }, classInfo.name)));
  }
}
