// The JSON that is embedded in the report, and the previews of its images. A skipped image has no `key`.

const readEmbeddedJson = (name) => JSON.parse(getElement(`${name}-data`).textContent);
const images = readEmbeddedJson("images");
for (const image of images) image.labels = image.counts?.map(([classId]) => classId);
const classesById = new Map(readEmbeddedJson("classes").map((classInfo) => [classInfo.label, classInfo]));
const scores = readEmbeddedJson("scores");

// `fetch` is not allowed on a file: URL, so the instances are in a script that assigns `document.currentScript.objects`.
function loadInstances(image) {
  return new Promise((resolve) => {
    const script = createElement("script", { src: `report/${image.key}-objects.js` });
    script.onload = script.onerror = () => {
      resolve(script.objects ?? []);
      script.remove();
    };
    document.head.append(script);
  });
}

// `variant` is "thumb" or "view".
function createImagePreview(image, variant) {
  if (!image.key) return createSpan("preview", createSpan("skip-reason", image.reason));
  return createPreview(`report/${image.key}-${variant}.jpg`, image.size, () => loadInstances(image), classesById);
}

// A click opens `image` in the viewer, where the arrow keys move through the list `listId`.
function createImageTile(image, listId, note) {
  const badges = [image.labelled && "labelled", image.status !== "ok" && image.status];
  return createTile(image, { preview: createImagePreview(image, "thumb"), badges, note, onclick: () => openViewer(listId, image) });
}
