// The tab holds the video and the history, so that they outlast the connection and the server.
// Gradio runs this file with `element` (page.html), `props` (the settings) and `server` (the functions of page.py).

const ui = {}; // the page's elements, by their ids
for (const node of element.querySelectorAll("[id]")) ui[node.id] = node;

let currentClip = null; // the chosen file, and its path on the server
let currentTurns = []; // the history, as [question, answer] pairs
let queue = Promise.resolve(); // requests are made one after another

function append(parent, tag, properties) {
  const child = Object.assign(document.createElement(tag), properties);
  parent.append(child);
  return child;
}

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

async function send(clip, message) {
  const reply = await server.reply({ ...message, video: clip.path });
  if (!reply) throw new Error("no reply"); // Gradio gives nothing when the connection fails
  return reply;
}

// The server's reply, however long it is away. There is none once `isWanted` gives false.
async function request(clip, message, isWanted) {
  while (isWanted()) {
    try {
      let reply = await send(clip, message);
      if (reply.absent) {
        const body = new FormData();
        body.append("files", clip.file);
        const response = await fetch("gradio_api/upload", { method: "POST", body });
        if (!response.ok) return isWanted() ? { problem: await response.text() } : null;
        [clip.path] = await response.json();
        reply = await send(clip, message);
      }
      ui.problem.textContent = "";
      return isWanted() ? reply : null;
    } catch {
      ui.problem.textContent = "The server cannot be reached. Your video and questions are kept until it is back.";
      await sleep(1000);
    }
  }
  return null;
}

function startConversation() {
  currentTurns = [];
  ui.chat.textContent = "";
  ui.problem.textContent = "";
  ui.moment.hidden = true;
  ui.seek.hidden = true;
}

function chooseFile() {
  const [file] = ui.file.files;
  if (!file) return;
  if (file.size > props.megabytes * 1e6) {
    ui.file.value = "";
    ui.problem.textContent = `${file.name} is larger than ${props.megabytes} MB.`;
    return;
  }
  if (currentClip) ui.caption.value = "";
  const clip = { file, path: "" };
  currentClip = clip;
  startConversation();
  ui.warnings.textContent = "";
  ui.player.hidden = true;
  ui.unplayable.hidden = true;
  queue = queue.then(() => showClip(clip));
}

async function showClip(clip) {
  const reply = await request(clip, {}, () => clip === currentClip);
  if (!reply) return;
  if (reply.problem) {
    ui.problem.textContent = reply.problem;
    return;
  }
  ui.player.poster = reply.picture;
  ui.player.src = URL.createObjectURL(clip.file);
  ui.player.hidden = false;
}

function showWhetherPlayable() {
  const playable = !ui.player.error && ui.player.videoWidth > 0;
  ui.player.controls = playable;
  ui.unplayable.hidden = playable;
}

function submitQuestion(event) {
  event.preventDefault();
  if (!currentClip) {
    ui.problem.textContent = "Upload a video first.";
    return;
  }
  const question = ui.question.value.trim();
  if (!question) return;
  ui.question.value = "";
  append(ui.chat, "p", { className: "question", textContent: question });
  const bubble = append(ui.chat, "p", { textContent: "…" });
  ui.chat.scrollTop = ui.chat.scrollHeight;
  const clip = currentClip;
  const message = { question, caption: ui.caption.value, history: currentTurns };
  queue = queue.then(() => answer(clip, message, bubble));
}

async function answer(clip, message, bubble) {
  const reply = await request(clip, message, () => message.history === currentTurns);
  if (!reply) return;
  bubble.className = reply.problem ? "problem" : "answer";
  bubble.textContent = reply.problem ?? reply.text;
  if (reply.truncated) append(bubble, "small", { textContent: "Cut off at the length limit, decode.max_length." });
  ui.chat.scrollTop = ui.chat.scrollHeight;
  if (reply.problem) return;
  message.history.push([message.question, reply.text]);
  ui.name.textContent = reply.model; // a restart may have changed it
  ui.warnings.textContent = reply.warnings.join("\n");
  showSpan(reply);
}

function showSpan(reply) {
  ui.moment.hidden = !reply.span;
  ui.seek.hidden = !reply.span || !ui.player.controls;
  if (!reply.span) return;
  const [start, end] = reply.span;
  ui.frame.src = reply.picture;
  ui.span.textContent = `The answer attended to ${start.toFixed(1)} to ${end.toFixed(1)} s.`;
  ui.seek.onclick = () => {
    ui.player.currentTime = start;
    ui.player.play();
  };
}

ui.name.textContent = props.model;
ui.file.onchange = chooseFile;
ui.player.onloadedmetadata = showWhetherPlayable;
ui.player.onerror = showWhetherPlayable;
ui.form.onsubmit = submitQuestion;
ui.again.onclick = startConversation;
