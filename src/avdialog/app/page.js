// The tab holds the video and the history, so that they outlast the connection and the server.
// Gradio runs this file after requests.js and position.js, with `element` (page.html) and `props` (the server's settings).

const UNREACHABLE = "The server cannot be reached. Your video and questions are kept until it is back.";
const NEAR_END_PIXELS = 16;
const STAGES = {
  queued: "Waiting for its turn",
  unreachable: "Waiting for the server",
  sending: "Sending",
  uploading: "Uploading the video",
  waiting: "Waiting for the model, which is busy",
  reading: "Reading the video",
  answering: "Answering",
};

const ui = {}; // the page's elements, by their ids
for (const node of element.querySelectorAll("[id]")) ui[node.id] = node;

let settings = null;
let current = null; // the conversation about the video that is shown
let next = null; // the one about a chosen file. It replaces the current one only when the server has opened the file.

function append(parent, tag, properties = {}) {
  const child = Object.assign(document.createElement(tag), properties);
  parent.append(child);
  return child;
}

function scrollToEnd() {
  ui.chat.scrollTop = ui.chat.scrollHeight;
}

function isAtEnd() {
  return ui.chat.scrollHeight - ui.chat.scrollTop - ui.chat.clientHeight < NEAR_END_PIXELS;
}

// What is going on

function showSettings(given) {
  settings = given;
  ui.name.textContent = settings.model;
  ui.limit.textContent = settings.megabytes;
  ui.captioning.hidden = !settings.reads_caption;
}

function showServer(status) {
  if (!status) {
    ui.problem.textContent = UNREACHABLE;
    return;
  }
  showSettings(status);
  clearUnreachable();
}

function clearUnreachable() {
  if (ui.problem.textContent === UNREACHABLE) ui.problem.textContent = "";
}

// Fill `box` with a progress bar, and return the function that updates it.
function progressIn(box) {
  box.textContent = "";
  const label = append(box, "span");
  const bar = append(box, "progress");
  const started = Date.now();
  return function showStage(stage, fraction, text) {
    if (text) {
      const isFollowed = isAtEnd(); // a reader who has scrolled back is left there
      label.textContent = `${text}…`;
      if (isFollowed) scrollToEnd();
    } else if (fraction === undefined) {
      const seconds = Math.floor((Date.now() - started) / 1000);
      label.textContent = seconds > 0 ? `${STAGES[stage]}… ${seconds} s` : `${STAGES[stage]}…`;
      bar.removeAttribute("value");
    } else {
      label.textContent = `${STAGES[stage]}… ${Math.floor(100 * fraction)}%`;
      bar.value = fraction;
    }
  };
}

// Choosing a video

// A clip has the `file`, its `path` on the server, and `opened`, which gives whether the server could open it.
function newConversation(clip) {
  return { clip, turns: [], log: append(ui.chat, "div"), queue: Promise.resolve() };
}

function isAlive(conversation) {
  return conversation === current || conversation === next;
}

function chooseFile() {
  const [file] = ui.file.files;
  if (!file) {
    showFileName(); // the dialog was cancelled
    return;
  }
  const problem = tooLarge(file, settings.megabytes);
  if (problem) {
    refuseFile(problem);
    return;
  }
  ui.problem.textContent = "";
  const clip = { file, path: "" };
  next = newConversation(clip);
  clip.opened = openClip(clip);
  showWhen();
}

// The chooser names the video that questions go to, and not one that was refused.
function showFileName() {
  const files = new DataTransfer();
  const conversation = next ?? current;
  if (conversation) files.items.add(conversation.clip.file);
  ui.file.files = files.files;
}

function refuseFile(problem) {
  ui.problem.textContent = problem;
  showFileName();
}

async function openClip(clip) {
  const isWanted = () => clip === next?.clip;
  const oldCaption = current ? ui.caption.value : null;
  const showStage = progressIn(ui.loading);
  showStage("uploading", 0);
  ui.loading.hidden = false;

  let reply = await keepCopy(clip);
  const message = { caption: current ? "" : ui.caption.value };
  reply ??= await replyTo({ clip, message, isWanted, showStage, showServer });
  if (!isWanted()) return false;

  clearUnreachable();
  ui.loading.hidden = true;
  if (reply.problem) {
    next = null;
    refuseFile(reply.problem);
    showWhen();
    return false;
  }
  current = next;
  next = null;
  ui.chat.replaceChildren(current.log);
  if (ui.caption.value === oldCaption) ui.caption.value = ""; // one that was typed meanwhile is the new video's
  showClip(clip, reply);
  return true;
}

// A chosen file only points to the disk, and is lost if it moves or changes there. Gives a problem, or null.
async function keepCopy(clip) {
  try {
    const content = await new Response(clip.file.stream()).blob();
    clip.file = new File([content], clip.file.name, { type: clip.file.type });
    return null;
  } catch {
    return { problem: `The browser cannot read ${clip.file.name}. It may have moved, or the disk may be full.` };
  }
}

function showClip(clip, reply) {
  showFileName();
  URL.revokeObjectURL(ui.player.src);
  ui.player.removeAttribute("src");
  ui.player.load(); // stops the last file
  if (reply.still) {
    ui.still.src = reply.picture;
  } else {
    ui.player.poster = reply.picture ?? "";
    ui.player.classList.toggle("sound", !reply.picture);
    ui.player.src = URL.createObjectURL(clip.file);
  }
  ui.still.hidden = !reply.still;
  ui.player.hidden = reply.still;
  ui.unplayable.hidden = true;
  ui.warnings.textContent = reply.warnings.join("\n");
  showWhen();
}

function kindOfClip() {
  return ui.player.classList.contains("sound") ? "sound" : "video";
}

function showWhetherPlayable() {
  const playable = !ui.player.error && (kindOfClip() === "sound" || ui.player.videoWidth > 0);
  ui.unplayable.textContent = `This browser cannot play the ${kindOfClip()}, but you can ask about it.`;
  ui.player.controls = playable;
  ui.unplayable.hidden = playable;
  for (const button of ui.chat.querySelectorAll("figure button")) button.hidden = !playable;
  for (const button of ui.chat.querySelectorAll(".time")) button.disabled = !playable;
  showWhen();
}

// When a question is asked

// Until a chosen file is open, the player still has the last one.
function hasPosition() {
  return !next && !ui.player.hidden && ui.player.controls;
}

// The seconds at which a question would be asked now, or null for the whole video.
function timeOfQuestion() {
  return hasPosition() && !ui.whole.checked ? positionOf(ui.player) : null;
}

function showWhen() {
  const time = timeOfQuestion();
  ui.when.textContent = time === null ? `whole ${next ? "video" : kindOfClip()}` : atPosition(time);
  ui.timing.hidden = ui.player.hidden && !next; // a still picture has no time
  if (ui.timing.hidden) ui.when.textContent = ""; // or a screen reader would still say it
  ui.choosing.hidden = !hasPosition();
}

function movePlayer(time) {
  ui.player.currentTime = time;
  ui.player.scrollIntoView({ block: "nearest" }); // on a narrow screen it is above the chat
}

// Asking

function startAgain() {
  ui.chat.textContent = "";
  ui.problem.textContent = "";
  if (current) current = newConversation(current.clip);
  if (next) next = newConversation(next.clip);
}

function submitQuestion(event) {
  event.preventDefault();
  const conversation = next ?? current;
  const question = ui.question.value.trim();
  if (!conversation) {
    ui.problem.textContent = "Upload a video first.";
    return;
  }
  if (!question) {
    ui.problem.textContent = "Type a question first.";
    ui.question.focus();
    return;
  }
  if (ui.problem.textContent !== UNREACHABLE) ui.problem.textContent = "";
  ui.question.value = "";
  ui.chat.append(conversation.log); // below any questions about a file that was refused
  const time = timeOfQuestion(); // now, as the video plays on while the question waits
  showQuestion(conversation.log, question, time);
  const bubble = append(conversation.log, "div", { className: "bubble pending" });
  const showStage = progressIn(bubble);
  showStage("queued");
  scrollToEnd();
  // Until the new video is open, the box may still hold the last one's caption.
  const caption = next ? null : ui.caption.value;
  conversation.queue = conversation.queue.then(() => ask(conversation, { question, time, caption }, bubble, showStage));
}

async function ask(conversation, { question, time, caption }, bubble, showStage) {
  const clip = conversation.clip;
  if (!(await clip.opened)) {
    showFailure(bubble, `Not asked, as ${clip.file.name} was not opened.`);
    return;
  }
  const message = { question, time, caption: caption ?? ui.caption.value, history: conversation.turns };
  const isWanted = () => isAlive(conversation);
  const reply = await replyTo({ clip, message, isWanted, showStage, showServer });
  if (!reply) return;
  clearUnreachable();
  if (reply.problem) {
    showFailure(bubble, reply.problem);
  } else {
    conversation.turns.push([question, reply.text, time]);
    showAnswer(bubble, reply, time !== null);
  }
  scrollToEnd();
}

function showQuestion(log, question, time) {
  const bubble = append(log, "div", { className: "bubble question", textContent: question });
  if (time === null) return;
  const title = "Move the player there";
  const button = append(bubble, "button", { className: "time", textContent: atPosition(time), title });
  button.onclick = () => movePlayer(time);
}

function showFailure(bubble, problem) {
  bubble.className = "bubble problem";
  bubble.textContent = problem;
}

function showAnswer(bubble, reply, isTimed) {
  bubble.className = "bubble answer";
  bubble.textContent = reply.text;
  if (!reply.text.trim()) append(bubble, "small", { textContent: "The model gave an empty answer." });
  if (reply.truncated) append(bubble, "small", { textContent: "Cut off at the length limit, decode.max_length." });
  if (reply.span) showSpan(bubble, reply.span, reply.picture, isTimed);
  ui.warnings.textContent = reply.warnings.join("\n");
}

function showSpan(bubble, [start, end], picture, isTimed) {
  const figure = append(bubble, "figure");
  if (picture) append(figure, "img", { src: picture, alt: "" });
  const span = isTimed ? `${asClock(start)} to ${asClock(end)}` : `${start.toFixed(1)} to ${end.toFixed(1)} s`;
  append(figure, "figcaption", { textContent: `Attended to ${span}` });
  const button = append(figure, "button", { textContent: "Play from there", hidden: !ui.player.controls });
  button.onclick = () => {
    movePlayer(start);
    ui.player.play();
  };
}

showSettings(props);
ui.file.onchange = chooseFile;
ui.player.onloadedmetadata = showWhetherPlayable;
ui.player.onerror = showWhetherPlayable;
for (const event of ["timeupdate", "seeking", "play", "pause", "ended"]) ui.player.addEventListener(event, showWhen);
ui.whole.onchange = showWhen;
ui.form.onsubmit = submitQuestion;
ui.again.onclick = startAgain;
