// The editing tools, and the pointer gestures that apply them. A gesture has its `points` in image coordinates,
// the `hitInstance` under its first point, `isDrag`, and a `preview` element once one is drawn.

const DRAG_THRESHOLD_PIXELS = 5;
const SPLIT_SAMPLE_FRACTIONS = [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9]; // along the line, from its centre outwards
const getEndpoints = (points) => [points[0], points.at(-1)];
const getBrushRadius = () => Math.max(getElement("brush-size").value / viewport.scale, 0.5);
const isInsideImage = (point) => point.every((coordinate, axis) => coordinate >= 0 && coordinate < editor.image.size[axis]);

// Return the [x, y, width, height] box between the endpoints of `points`, clipped to the image.
function computeDragBox(points) {
  const [[left, right], [top, bottom]] = [0, 1].map((axis) =>
    getEndpoints(points).map((point) => Math.max(0, Math.min(point[axis], editor.image.size[axis]))).sort((a, b) => a - b));
  return [left, top, right - left, bottom - top];
}

function createStrokePreview(className, points) {
  return createSvgElement("path", { class: className, d: `M${points[0]}L${points.join(" ")}`, "stroke-width": 2 * getBrushRadius() });
}

// `createPreview(points)` draws a gesture in progress. `applyGesture` returns the promise of its edit, if it makes one.
const TOOLS = {
  add: {
    name: "Add", key: "A", icon: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5M12 9v6M9 12h6",
    hint: "Click a missed object, or drag a box around it. Click an outlined one to select it. Shift-click grows, Alt-click trims.",
    createPreview(points) {
      const [x, y, width, height] = computeDragBox(points);
      return createSvgElement("path", { class: "line box", d: `M${x} ${y}h${width}v${height}h${-width}Z` });
    },
    applyGesture({ points, hitInstance, isDrag }) {
      if (!isDrag && hitInstance) return selectInstance(hitInstance.id === editor.selectedId ? undefined : hitInstance);
      selectInstance();
      const boxXywh = computeDragBox(points);
      if (isDrag ? !boxXywh[2] || !boxXywh[3] : !isInsideImage(points[0])) return;
      const prompt = isDrag ? { box: boxXywh } : { point: points[0] };
      return editImage("add", { name: editor.activeClassId, ...prompt }, (instance) => (editor.lastId = instance?.id));
    },
  },
  grow: {
    name: "Grow", key: "G", icon: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18ZM12 8v8M8 12h8",
    hint: "Select an object, then click a part that it lacks.",
    applyGesture({ points: [point], hitInstance }) {
      const instance = findInstance(editor.selectedId) ?? (hitInstance ? undefined : findInstance(editor.lastId));
      if (!instance) return hitInstance ? selectInstance(hitInstance) : showToast("First click the object to grow");
      return editImage("grow", { id: instance.id, point });
    },
  },
  trim: {
    name: "Trim", key: "T", icon: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18ZM8 12h8",
    hint: "Click a part of an object that does not belong to it.",
    applyGesture({ points: [point], hitInstance }) {
      return hitInstance ? editImage("trim", { id: hitInstance.id, point }) : showToast("Click inside an object");
    },
  },
  split: {
    name: "Split", key: "S", icon: "M9 5a7 7 0 0 0 0 14ZM15 5a7 7 0 0 1 0 14Z",
    hint: "Drag a line across an object to cut it in two.",
    createPreview: (points) => createSvgElement("path", { class: "line", d: `M${getEndpoints(points).join(" ")}` }),
    applyGesture({ points, isDrag }) {
      const line = getEndpoints(points);
      const interpolatePoint = (fraction) => line[0].map((start, axis) => start + fraction * (line[1][axis] - start));
      const crossedInstances = SPLIT_SAMPLE_FRACTIONS.map((fraction) => viewport.findInstanceAt(interpolatePoint(fraction))).filter(Boolean);
      const instance = crossedInstances.find(({ id }) => id === editor.selectedId) ?? crossedInstances[0];
      return isDrag && instance ? editImage("split", { id: instance.id, line }) : showToast("Drag a line across an object");
    },
  },
  join: {
    name: "Join", key: "J", icon: "M12 7.5a5.5 5.5 0 1 0 0 9 5.5 5.5 0 1 0 0-9Z",
    hint: "Click an object, then each piece that belongs to it. Click beside them to start another.",
    applyGesture({ hitInstance }) {
      if (!hitInstance || editor.selectedId === null || hitInstance.id === editor.selectedId) return selectInstance(hitInstance);
      return editImage("join", { ids: [editor.selectedId, hitInstance.id] });
    },
  },
  brush: {
    name: "Brush", key: "B", icon: "M20 4 10 14M10 14c-3-1-5 1-5 3 0 1.5-1 2.5-2 3 5 1 9-1 7-6Z", usesBrush: true,
    hint: "Paint onto the selected object, or the one where you start. With neither, paint a new one. Esc lets go.",
    createPreview: (points) => createStrokePreview("brush-stroke", points),
    applyGesture({ points, hitInstance }) {
      const id = editor.selectedId ?? hitInstance?.id;
      const target = id === undefined ? { name: editor.activeClassId } : { id };
      return editImage("paint", { stroke: points, radius: getBrushRadius(), ...target }, selectInstance);
    },
  },
  eraser: {
    name: "Eraser", key: "E", icon: "M8 20l-5-5L14 4l7 7-9 9ZM8 20h13M8.5 9.5l7 7", usesBrush: true,
    hint: "Rub out parts of the selected object, or of all objects if none is selected.",
    createPreview: (points) => createStrokePreview("eraser-stroke", points),
    applyGesture: ({ points }) => editImage("erase", { stroke: points, radius: getBrushRadius(), id: editor.selectedId ?? undefined }),
  },
};

const pointer = { tool: TOOLS.add, gesture: null, point: null, isSpaceHeld: false };
const brushCursor = createElement("div", { className: "brush-cursor" });
viewport.root.append(brushCursor);

function selectTool(tool) {
  pointer.tool = tool;
  getElement("tool-hint").textContent = tool.hint;
  getElement("brush-controls").hidden = !tool.usesBrush;
  viewport.root.dataset.tool = tool.usesBrush ? "brush" : tool.name.toLowerCase();
  resizeBrush(1);
}

// Multiply the brush radius by `factor`. A `factor` of 1 only updates the cursor.
function resizeBrush(factor) {
  const slider = getElement("brush-size");
  slider.value = Math[factor > 1 ? "ceil" : "floor"](slider.value * factor);
  brushCursor.style.width = brushCursor.style.height = `${2 * slider.value}px`;
}

function cancelGesture() {
  pointer.gesture?.preview?.remove();
  pointer.gesture = null;
  viewport.root.classList.remove("panning");
}

function setGesturePreview(gesture, preview) {
  gesture.preview?.remove();
  viewport.gestureLayer.append((gesture.preview = preview));
}

viewport.root.onpointerdown = (event) => {
  const isPanning = event.button > 0 || pointer.isSpaceHeld;
  if (pointer.gesture || (!isPanning && !editor.image?.objects)) return;
  document.activeElement.blur();
  viewport.root.setPointerCapture(event.pointerId);
  viewport.root.classList.toggle("panning", isPanning);
  const point = viewport.getImagePoint(event);
  const modifierTool = pointer.tool === TOOLS.add && (event.shiftKey ? TOOLS.grow : event.altKey && TOOLS.trim);
  const tool = isPanning ? null : modifierTool || pointer.tool;
  const hitInstance = event.target.instance ?? viewport.findInstanceAt(point);
  pointer.gesture = { tool, imageKey: editor.image?.key, points: [point], hitInstance, isDrag: false };
  if (tool?.usesBrush) setGesturePreview(pointer.gesture, tool.createPreview([point]));
};

viewport.root.onpointermove = (event) => {
  const { gesture } = pointer;
  const point = (pointer.point = viewport.getImagePoint(event));
  brushCursor.style.translate = `${event.clientX}px ${event.clientY}px`;
  if (!gesture) return;
  const [dx, dy] = point.map((coordinate, axis) => (gesture.points[0][axis] - coordinate) * viewport.scale);
  if (!gesture.tool) return viewport.panBy(dx, dy);
  gesture.points.push(point);
  gesture.isDrag = Math.hypot(dx, dy) > DRAG_THRESHOLD_PIXELS;
  if (gesture.tool.createPreview && (gesture.isDrag || gesture.preview)) setGesturePreview(gesture, gesture.tool.createPreview(gesture.points));
};

// The preview remains, animated, until the server responds.
viewport.root.onpointerup = async () => {
  const { gesture } = pointer;
  if (!gesture?.tool || gesture.imageKey !== editor.image?.key) return cancelGesture();
  pointer.gesture = null;
  if (!gesture.preview) setGesturePreview(gesture, createSvgElement("path", { class: "point", d: `M${gesture.points[0]}Z` }));
  gesture.preview.classList.add("pending");
  await gesture.tool.applyGesture(gesture);
  gesture.preview.remove();
};

viewport.root.onpointercancel = cancelGesture;
viewport.root.onpointerleave = () => (pointer.point = null);
viewport.root.oncontextmenu = (event) => event.preventDefault();
getElement("brush-size").oninput = () => resizeBrush(1);
getElement("brush-size").onpointerup = ({ target }) => target.blur();

getElement("tools").append(...Object.entries(TOOLS).map(([toolId, { name, icon, hint }]) => {
  const iconElement = createSvgElement("svg", { viewBox: "0 0 24 24" }, createSvgElement("path", { d: icon }));
  const button = createElement("button", { title: hint }, iconElement, name);
  button.dataset.command = toolId;
  return button;
}));
selectTool(TOOLS.add);
