// The command table, which defines the buttons' behaviour, the keyboard shortcuts and the help dialog.

const IS_MAC = navigator.platform.startsWith("Mac");
const PAN_STEP_PIXELS = 120;
const ZOOM_STEP_FACTOR = 1.4;
const isImageOpen = () => currentView === "review" && Boolean(editor.image);
const isImageEditable = () => isImageOpen() && Boolean(editor.image.objects);
const hasInstances = () => isImageEditable() && editor.image.objects.length > 0;

const makeToggleCommand = (hiddenClassName) => ({
  canRun: isImageOpen,
  run: () => viewport.root.classList.toggle(hiddenClassName),
  isPressed: () => !viewport.root.classList.contains(hiddenClassName),
});
const makePanCommand = (key, dx, dy) => ({
  keys: [`Shift+${key}`], canRun: isImageOpen, repeatable: true, run: () => viewport.panBy(dx * PAN_STEP_PIXELS, dy * PAN_STEP_PIXELS),
});
const makeZoomCommand = (keys, factor) => ({
  keys, canRun: isImageOpen, repeatable: true, run: () => viewport.zoomBy(factor, pointer.point ?? undefined),
});
const makeViewCommand = (view, key, text) => ({
  text, keys: [key], run: () => navigateToView(view), isPressed: () => currentView === view,
});

function removeInstance() {
  const instance = findInstance(editor.selectedId) ?? (pointer.point && viewport.findInstanceAt(pointer.point));
  if (instance) editImage("remove", { id: instance.id });
  else showToast("Select an object, or point at one");
}

// Commands by section of the help dialog. Only `keys` is required.
//   text: its entry in the help dialog. A command with `text` but no `run` only documents others.
//   canRun(): whether it is available. repeatable: whether a held key repeats it.
//   isPressed(), isHidden(), isDisabled(): the state of its buttons. `isDisabled` defaults to the negation of `canRun`.
const COMMANDS = {
  "Tools": {
    ...Object.fromEntries(Object.entries(TOOLS).map(([toolId, tool]) => [toolId, {
      text: tool.name, keys: [tool.key], canRun: isImageOpen, run: () => selectTool(tool), isPressed: () => pointer.tool === tool,
    }])),
    brushSizeHelp: { text: "Smaller, larger brush", keys: ["[", "]"] },
    shrinkBrush: { keys: ["["], canRun: isImageOpen, repeatable: true, run: () => resizeBrush(0.8) },
    enlargeBrush: { keys: ["]"], canRun: isImageOpen, repeatable: true, run: () => resizeBrush(1.25) },
  },
  "Objects": {
    selectionHelp: { text: "Select the previous, next", keys: ["↑", "↓"] },
    selectPrevious: { keys: ["↑"], canRun: hasInstances, repeatable: true, run: () => moveSelection(-1) },
    selectNext: { keys: ["↓"], canRun: hasInstances, repeatable: true, run: () => moveSelection(1) },
    clearSelection: { text: "Select none", keys: ["Esc"], canRun: isImageOpen, run: () => (pointer.gesture ? cancelGesture() : selectInstance()) },
    classDigitsHelp: { text: "Choose one of the first ten classes", keys: ["1…9", "0"] },
    ...Object.fromEntries([..."1234567890"].map((digit, index) => [`applyClass${digit}`, {
      keys: [digit], canRun: () => isImageEditable() && index < classesById.size, run: () => applyClass(reviewState.classes[index].label),
    }])),
    pickClass: { text: "Find or add a class", keys: ["C"], canRun: isImageEditable, run: findOrAddClass },
    removeInstance: { text: "Remove the selected, or the one pointed at", keys: ["X", "Del"], canRun: hasInstances, run: removeInstance },
    clearImage: { text: "Remove all", keys: ["Shift+X"], canRun: hasInstances, run: () => editImage("clear", {}) },
    undo: {
      text: "Undo", keys: ["Ctrl+Z"], run: () => stepHistory("undo"),
      canRun: () => reviewState.can_undo || taskQueue.pendingCount > 0, isDisabled: () => !reviewState.can_undo,
    },
    redo: {
      text: "Redo", keys: ["Ctrl+Y", "Ctrl+Shift+Z"], run: () => stepHistory("redo"),
      canRun: () => reviewState.can_redo || taskQueue.pendingCount > 0, isDisabled: () => !reviewState.can_redo,
    },
  },
  "Photos": {
    acceptImage: { text: "Accept, and go on", keys: ["Enter"], canRun: isImageEditable, run: acceptImage },
    skipImage: { text: "Skip for now", keys: ["→"], canRun: isImageOpen, run: skipImage, isHidden: () => editor.image?.state === "accepted" },
    openPrevious: {
      text: "Previous photo", keys: ["←"], run: openPreviousImage,
      canRun: () => currentView === "review" && editor.visitedKeys.length > 0,
    },
    reopenImage: {
      text: "Reopen an accepted photo", keys: ["R"], run: () => editImage("reopen", {}),
      canRun: () => isImageEditable() && editor.image.state === "accepted", isHidden: () => editor.image?.state !== "accepted",
    },
    showClasses: makeViewCommand("classes", "K", "Classes"),
    showReview: makeViewCommand("review", "Q", "Review"),
    showGallery: makeViewCommand("photos", "P", "All photos"),
    finishReview: { text: "Finish", keys: ["Ctrl+Enter"], run: () => enqueueTask(() => showFinishDialog({ state: "ready" })) },
    showHelp: { text: "These keys", keys: ["?"], run: () => getElement("help").showModal() },
  },
  "Looking": {
    zoomHelp: { text: "Zoom", keys: ["+", "-", "Wheel"] },
    zoomIn: makeZoomCommand(["+", "="], ZOOM_STEP_FACTOR),
    zoomOut: makeZoomCommand(["-"], 1 / ZOOM_STEP_FACTOR),
    fitImage: { text: "Fit the photo", keys: ["F"], canRun: isImageOpen, run: () => viewport.fitImage() },
    dragHelp: { text: "Pan", keys: ["Space+drag", "Right drag"] },
    panHelp: { text: "Pan by steps", keys: ["Shift+arrows"] },
    panLeft: makePanCommand("←", -1, 0),
    panRight: makePanCommand("→", 1, 0),
    panUp: makePanCommand("↑", 0, -1),
    panDown: makePanCommand("↓", 0, 1),
    toggleOverlay: { text: "Show the outlines", keys: ["O"], ...makeToggleCommand("overlay-hidden") },
    toggleLabels: { text: "Show the names", keys: ["N"], ...makeToggleCommand("labels-hidden") },
  },
};
const commandsById = Object.assign({}, ...Object.values(COMMANDS));
const commandButtons = document.querySelectorAll("[data-command]");
const createKeyLabel = (key) => createElement("kbd", {}, key.replace("Ctrl+", IS_MAC ? "⌘" : "Ctrl+"));

function updateCommandButtons() {
  for (const button of commandButtons) {
    const { canRun, isPressed, isDisabled, isHidden } = commandsById[button.dataset.command];
    button.disabled = isDisabled ? isDisabled() : canRun?.() === false;
    button.hidden = Boolean(isHidden?.());
    if (isPressed) button.ariaPressed = isPressed();
  }
}

function runCommand(command) {
  command.run();
  updateCommandButtons();
}

const KEY_NAMES = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", Escape: "Esc", Delete: "Del", Backspace: "Del" };

// Return a keyboard event's shortcut in the notation of a command's `keys`, or null for an Alt combination.
function formatShortcut({ key, code, ctrlKey, metaKey, shiftKey, altKey }) {
  // Some keyboard layouts need Shift for digits, and Alt or AltGr for punctuation.
  if (/^[\d[\]+=?-]$/.test(key) && !metaKey && (altKey || !ctrlKey)) return key;
  if (altKey) return null;
  const keyName = KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  const hasModifier = ctrlKey || metaKey || shiftKey;
  return !hasModifier && code.startsWith("Digit") ? code.at(-1) : `${ctrlKey || metaKey ? "Ctrl+" : ""}${shiftKey ? "Shift+" : ""}${keyName}`;
}

document.addEventListener("keydown", (event) => {
  if (event.defaultPrevented || document.querySelector("dialog[open]") || event.target.matches("input, select")) return;
  const shortcut = formatShortcut(event);
  if (event.target.matches("button") && (shortcut === "Enter" || shortcut === " ")) return;
  if (shortcut === " " && isImageOpen()) return setSpaceHeld(event, true);
  const command = Object.values(commandsById).find(({ keys, run }) => run && keys.includes(shortcut));
  if (!command || command.canRun?.() === false) return;
  event.preventDefault();
  if (!event.repeat || command.repeatable) runCommand(command);
});

function setSpaceHeld(event, isHeld) {
  if (isHeld) event.preventDefault();
  viewport.root.classList.toggle("pan-ready", (pointer.isSpaceHeld = isHeld));
}

document.addEventListener("keyup", (event) => event.key === " " && setSpaceHeld(event, false));
addEventListener("blur", (event) => setSpaceHeld(event, false));
// A clicked button must not take the focus, or Enter would activate it again instead of accepting the image.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button") || event.target.closest("dialog")) return;
  event.preventDefault();
  document.activeElement.blur();
});

for (const button of commandButtons) {
  const command = commandsById[button.dataset.command];
  button.append(createKeyLabel(command.keys[0]));
  button.onclick = ({ detail: clickCount }) => {
    // The second click of a double click would accept the next image before the user has seen it.
    if (clickCount < 2 || command !== commandsById.acceptImage) runCommand(command);
  };
}
getElement("help-shortcuts").append(...Object.entries(COMMANDS).map(([sectionTitle, commands]) => createElement("section", {},
  createElement("h4", {}, sectionTitle),
  ...Object.values(commands)
    .filter(({ text }) => text)
    .map(({ text, keys }) => createElement("p", {}, createSpan("", text), ...keys.map(createKeyLabel))))));
