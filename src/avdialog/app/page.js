// The tab holds the video and the history, so that they outlast the connection and the server.
const ui = Object.fromEntries([...element.querySelectorAll("[id]")].map((node) => [node.id, node]));
const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
let clip, history, queue = Promise.resolve();
ui.name.textContent = props.model;

// The server's reply, however long it is away. There is none once `wanted` is false.
async function request(about, message, wanted) {
  const send = async () => (await server.reply({ ...message, video: about.path })) ?? Promise.reject();
  while (wanted()) {
    try {
      let reply = await send();
      if (reply.absent) {
        const body = new FormData();
        body.append("files", about.file);
        const response = await fetch("gradio_api/upload", { method: "POST", body });
        if (!response.ok) return wanted() && { problem: await response.text() };
        [about.path] = await response.json();
        reply = await send();
      }
      ui.problem.textContent = "";
      return wanted() && reply;
    } catch {
      ui.problem.textContent = "The server cannot be reached. Your video and questions are kept until it is back.";
      await new Promise((resume) => setTimeout(resume, 1000));
    }
  }
}

ui.again.onclick = () => {
  history = [];
  ui.chat.textContent = ui.problem.textContent = "";
  ui.moment.hidden = ui.seek.hidden = true;
};

ui.file.onchange = () => {
  const [file] = ui.file.files;
  if (!file) return;
  if (file.size > props.megabytes * 1e6) {
    ui.file.value = "";
    ui.problem.textContent = `${file.name} is larger than ${props.megabytes} MB.`;
    return;
  }
  if (clip) ui.caption.value = "";
  const about = (clip = { file, path: "" });
  ui.again.click();
  ui.warnings.textContent = "";
  ui.player.hidden = ui.unplayable.hidden = true;
  queue = queue.then(async () => {
    const reply = await request(about, {}, () => about === clip);
    if (reply?.problem) ui.problem.textContent = reply.problem;
    else if (reply) Object.assign(ui.player, { poster: reply.picture, src: URL.createObjectURL(file), hidden: false });
  });
};

ui.player.onloadedmetadata = ui.player.onerror = () => {
  ui.player.controls = ui.unplayable.hidden = !ui.player.error && ui.player.videoWidth > 0;
};

ui.form.onsubmit = (event) => {
  event.preventDefault();
  const [about, turns, question, caption] = [clip, history, ui.question.value.trim(), ui.caption.value];
  if (!clip) ui.problem.textContent = "Upload a video first.";
  if (!clip || !question) return;
  ui.question.value = "";
  add(ui.chat, "p", { className: "question", textContent: question });
  const answer = add(ui.chat, "p", { textContent: "…" });
  ui.chat.scrollTop = ui.chat.scrollHeight;
  queue = queue.then(async () => {
    const reply = await request(about, { question, caption, history: turns }, () => turns === history);
    if (!reply) return;
    Object.assign(answer, { className: reply.problem ? "problem" : "answer", textContent: reply.problem ?? reply.text });
    if (reply.truncated) add(answer, "small", { textContent: "Cut off at the length limit, decode.max_length." });
    ui.chat.scrollTop = ui.chat.scrollHeight;
    if (reply.problem) return;
    turns.push([question, reply.text]);
    ui.name.textContent = reply.model; // a restart may have changed it
    ui.warnings.textContent = reply.warnings.join("\n");
    ui.moment.hidden = !reply.span;
    ui.seek.hidden = !reply.span || !ui.player.controls;
    if (!reply.span) return;
    ui.frame.src = reply.picture;
    ui.span.textContent = `The answer attended to ${reply.span.map((time) => time.toFixed(1)).join(" to ")} s.`;
    ui.seek.onclick = () => Object.assign(ui.player, { currentTime: reply.span[0] }).play();
  });
};
