// The Finish dialog, which starts the run that saves the review and polls its progress, even if another tab started it.

const POLL_INTERVAL_MS = 400;
let isPolling = false;

// The server accepts no edits from the start of a save until one succeeds.
const isReviewLocked = () => ["running", "failed"].includes(reviewState.saving.state);

// `status` is "ready", "running", "done" or "failed". Each of `phases` is [name, completedCount, totalCount].
function showFinishDialog({ state: status, phases = [], error }) {
  const remainingCount = reviewState.total - reviewState.accepted;
  const [title, text] = {
    ready: ["Finish the review?", `${formatCount(reviewState.accepted ?? 0, "photo")} accepted. ` +
      (remainingCount && reviewState.learns ? `The other ${remainingCount.toLocaleString("en")} will be done again with what you taught, and the` : "The") +
      " masks, the annotations, the model and the report will be brought up to date. You can go on afterwards, but not undo what came before."],
    running: ["Bringing everything up to date", "You can close this page meanwhile, as long as coseg review keeps running."],
    done: ["Everything is up to date", "You can go on reviewing, or stop with Ctrl-C in the terminal. The new report is at:"],
    failed: ["Could not finish", `${formatSentence(error ?? "?")} Your corrections are safe.`],
  }[status];
  getElement("finish-title").textContent = title;
  getElement("finish-text").textContent = text;
  getElement("phases").replaceChildren(...phases.flatMap(([name, completedCount, totalCount]) => {
    const fraction = status === "done" ? 1 : Math.min(completedCount / (totalCount || 1), 1);
    return [createSpan("", name), createProgressBar(fraction), createSpan("muted", formatPercent(fraction))];
  }));
  getElement("finish-pending").hidden = status !== "running";
  Object.assign(getElement("finish-report"), { hidden: status !== "done", textContent: reviewState.report });
  Object.assign(getElement("finish-close"), {
    hidden: status === "running" || status === "failed", textContent: status === "ready" ? "Not yet" : "Close",
  });
  Object.assign(getElement("finish-start"), {
    hidden: status === "running" || status === "done", textContent: status === "ready" ? "Finish now" : "Try again",
  });
  if (!getElement("finish").open) getElement("finish").showModal();
  if (status !== "running") getElement(status === "done" ? "finish-close" : "finish-start").focus();
}

async function pollSaveProgress() {
  if (isPolling) return;
  isPolling = true;
  try {
    while (reviewState.saving.state === "running") {
      showFinishDialog(reviewState.saving);
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
      updateState(await fetchJson("state"));
    }
    showFinishDialog(reviewState.saving);
    selectInstance();
    if (!isReviewLocked()) enqueueTask(refreshPage);
  } catch (error) {
    showFinishDialog({ state: "failed", error: error.message });
  }
  isPolling = false;
}

getElement("finish-start").onclick = () => enqueueTask(async () => {
  updateState(await fetchJson("finish", {}));
  pollSaveProgress();
});
getElement("finish-close").onclick = () => getElement("finish").close();
getElement("finish").onclose = () => isReviewLocked() && getElement("finish").showModal();
