// The HTTP client and its task queue. The page stores no corrections: it renders the server's last response.
// In the server's JSON, `photo` is an image, `objects` are instances, `label` is a class id, and `box` is [x, y, width, height].

const TOAST_DURATION_MS = 3000;
const ERROR_TOAST_DURATION_MS = 8000;

let reviewState = { classes: [], notices: [], recent: [], saving: {} };
let classesById = new Map();

const formatSentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

// GET `path`, or POST to it if there is a `body`. The message of a thrown error is meant for the user.
async function fetchJson(path, body) {
  const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error("The review has stopped. Start coseg review again to go on.");
  });
  if (response.ok) return response.json();
  if (response.status === 400) throw new Error((await response.json()).error);
  if (response.status === 403) throw new Error("This page is from an earlier review. Open the address that coseg review printed.");
  throw new Error("Something went wrong. The terminal has the details.");
}

function showToast(text, className = "") {
  const toast = Object.assign(getElement("toast"), { textContent: formatSentence(text), className, hidden: false });
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (toast.hidden = true), className ? ERROR_TOAST_DURATION_MS : TOAST_DURATION_MS);
}

// Tasks run serially, in the order of the user's input. A failure cancels the tasks that are already queued,
// because they assume that it succeeded.
const taskQueue = { tail: Promise.resolve(), pendingCount: 0, failureCount: 0 };

function enqueueTask(task) {
  const { failureCount } = taskQueue;
  document.body.ariaBusy = ++taskQueue.pendingCount > 0;
  taskQueue.tail = taskQueue.tail
    .then(() => failureCount === taskQueue.failureCount && task())
    .catch(async (error) => {
      showToast(error.message, "error");
      setSaveStatus("");
      await refreshPage().catch(() => {}); // another tab may have changed the state
      taskQueue.failureCount++;
    })
    .finally(() => (document.body.ariaBusy = --taskQueue.pendingCount > 0));
  return taskQueue.tail;
}

function setSaveStatus(text) {
  getElement("save-status").textContent = text;
}

// Call `method` of the server's `Review` with `parameters`. Resolves once the change is on disk.
async function sendAction(method, parameters = {}) {
  setSaveStatus("Saving…");
  const response = await fetchJson("act", { method, ...parameters });
  setSaveStatus("Saved");
  updateState(response.state);
  return response;
}

addEventListener("beforeunload", (event) => getElement("save-status").textContent === "Saving…" && event.preventDefault());
