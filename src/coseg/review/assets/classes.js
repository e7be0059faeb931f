// The classes view, and the dialog that picks a class by name.

const EXAMPLE_CROP_SCALE = 1.25; // side of the square crop, relative to the long side of the box

function createExampleButton(image, classInfo) {
  const [x, y, width, height] = image.box;
  const side = Math.max(width, height) * EXAMPLE_CROP_SCALE;
  const viewBox = [x + (width - side) / 2, y + (height - side) / 2, side, side].join(" ");
  const button = createElement("button", {
    className: "example", title: image.path, ariaLabel: image.path, tabIndex: -1, onclick: () => navigateToImage(image),
  });
  button.loadContent = () => button.append(createSvgElement("svg", { viewBox },
    createSvgElement("image", { href: `photos/${image.key}/view.jpg`, width: image.size[0], height: image.size[1], preserveAspectRatio: "none" }),
    createSvgElement("rect", { x, y, width, height, rx: side / 30, stroke: classInfo.colour })));
  lazyLoader.observe(button);
  return button;
}

function editClasses(method, parameters, successMessage) {
  return enqueueTask(async () => {
    await sendAction(method, parameters);
    showToast(successMessage);
    await loadClassesView();
  });
}

function createClassCard({ label: classId, photos: imageCount, examples }) {
  const classInfo = classesById.get(classId);
  const nameInput = createElement("input", {
    type: "text", id: `name-${classId}`, value: classInfo.name, ariaLabel: `Name of class ${classId}`, autocomplete: "off", spellcheck: false,
    onkeydown({ key }) {
      if (key === "Escape") nameInput.value = classesById.get(classId).name;
      if (key === "Escape" || key === "Enter") nameInput.blur();
    },
    // The cards are not rendered again, because that would discard the click or Tab that blurred the input.
    onchange: () => enqueueTask(async () => {
      await sendAction("rename_class", { which: classId, name: nameInput.value });
      nameInput.value = classesById.get(classId).name;
      showToast(`Renamed to “${nameInput.value}”`);
    }),
  });
  const mergeClass = async () => {
    const target = await pickClass(`Merge “${nameInput.value}” into`, reviewState.classes.filter(({ label }) => label !== classId));
    if (target) editClasses("merge_classes", { members: [target.label, classId] }, `Merged “${nameInput.value}” into “${target.name}”`);
  };
  const dropClass = () => editClasses("drop_class", { which: classId }, `Dropped “${nameInput.value}”`);
  const createButton = (text, onclick) => createElement("button", { className: "text-button", onclick, disabled: classesById.size < 2 }, text);
  return createElement("div", { className: "card class-card" },
    createElement("div", { className: "row" }, createSwatch(classInfo), nameInput),
    examples.length
      ? createElement("div", { className: "examples" }, ...examples.map((image) => createExampleButton(image, classInfo)))
      : createElement("p", { className: "no-examples muted" }, "No examples yet. Add one on a photo."),
    createElement("div", { className: "row" },
      createSpan("muted", formatCount(imageCount, "photo")), createButton("Merge into…", mergeClass), createButton("Drop", dropClass)));
}

async function loadClassesView() {
  const { classes } = await fetchJson("classes");
  getElement("class-cards").replaceChildren(...classes.filter(({ label }) => classesById.has(label)).map(createClassCard));
}

getElement("add-class").onsubmit = (event) => {
  event.preventDefault();
  const name = getElement("new-class").value;
  event.target.reset();
  getElement("new-class").blur();
  editClasses("add_class", { name }, `Added “${name.trim()}”`);
};

// Resolve to one of `classes`, or to undefined on cancel. With `allowNew`, the result may be a new { name } without a `label`.
function pickClass(title, classes, allowNew = false) {
  const [dialog, input, optionList] = ["picker", "picker-input", "picker-options"].map(getElement);
  let activeIndex = 0;
  let pickedClass;
  const renderOptions = () => {
    const inputText = input.value.trim();
    const searchText = normaliseText(inputText);
    const isExactMatch = (classInfo) => normaliseText(classInfo.name) === searchText;
    const options = classes
      .filter((classInfo) => normaliseText(classInfo.name).includes(searchText))
      .sort((a, b) => isExactMatch(b) - isExactMatch(a));
    if (allowNew && inputText && !options.some(isExactMatch)) options.push({ name: inputText });
    activeIndex = (activeIndex + options.length) % options.length || 0;
    optionList.replaceChildren(...options.map((classInfo, index) => createElement("button", {
      className: "option", ariaPressed: index === activeIndex, tabIndex: -1,
      onclick() {
        pickedClass = classInfo;
        dialog.close();
      },
    }, classInfo.label && createSwatch(classInfo), createSpan("name", classInfo.label ? classInfo.name : `Add the class “${classInfo.name}”`))));
    optionList.children[activeIndex]?.scrollIntoView({ block: "nearest" });
  };
  input.oninput = () => {
    activeIndex = 0;
    renderOptions();
  };
  input.onkeydown = (event) => {
    const offset = { ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
    if (offset === undefined || event.isComposing) return;
    event.preventDefault();
    if (!offset) return optionList.children[activeIndex]?.click();
    activeIndex += offset;
    renderOptions();
  };
  getElement("picker-title").textContent = title;
  input.value = "";
  renderOptions();
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(pickedClass)));
}

async function findOrAddClass() {
  const classInfo = await pickClass(getElement("class-list-title").textContent, reviewState.classes, true);
  if (classInfo?.label) applyClass(classInfo.label);
  else if (classInfo) enqueueTask(async () => applyClass((await sendAction("add_class", { name: classInfo.name })).made));
}
