// Requests that outlast the connection and the server. Gradio gives `server`, with the functions of page.py.
//
// A request has a `clip`, a `message` for the server, and three functions: `isWanted()` says whether to go on,
// `showStage(stage, fraction, text)` shows how far it has come, with any of the answer that there is, and
// `showServer(status)` is given null while there is none.

const POLL_MILLISECONDS = 250;
const MOST_FAILURES = 3; // in a row, of a server that can be reached

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

function tooLarge(file, megabytes) {
  return file.size > megabytes * 1e6 ? `${file.name} is larger than ${megabytes} MB.` : null;
}

// The server's reply, however long it is away. It is null once the request is no longer wanted.
async function replyTo(request) {
  request.message.id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  let failures = 0;
  while (request.isWanted()) {
    const status = await call(server.status, { id: request.message.id });
    if (!request.isWanted()) break;
    showStatus(request, status);
    if (status) {
      const reply = await tryOnce(request, status.megabytes);
      if (reply) return request.isWanted() ? reply : null;
      failures += 1;
      if (failures === MOST_FAILURES) return { problem: "The server did not take the request. Its terminal may say why." };
    } else {
      failures = 0;
    }
    await sleep(POLL_MILLISECONDS);
  }
  return null;
}

// Gradio's functions give nothing, or throw, when the connection fails.
async function call(serverFunction, message) {
  try {
    return (await serverFunction(message)) ?? null;
  } catch {
    return null;
  }
}

function showStatus(request, status) {
  request.showServer(status);
  if (!status) request.showStage("unreachable");
  else if (status.stage) request.showStage(status.stage, undefined, status.text);
}

// Send the message, after the video if the server lacks it. The reply is null if the connection fails.
async function tryOnce(request, megabytes) {
  const reply = await send(request);
  if (!reply?.absent) return reply;
  const problem = tooLarge(request.clip.file, megabytes); // a restart may have lowered the limit
  if (problem) return { problem };
  const response = await upload(request);
  if (!response) return null;
  if (response.status !== 200) return { problem: `The upload failed: ${response.responseText}` };
  [request.clip.path] = JSON.parse(response.responseText);
  return send(request);
}

// Send the message, and ask how far it has come until its reply is here.
async function send(request) {
  request.showStage("sending");
  let isPending = true;
  async function poll() {
    await sleep(POLL_MILLISECONDS);
    while (isPending && request.isWanted()) {
      const status = await call(server.status, { id: request.message.id });
      if (isPending && request.isWanted()) showStatus(request, status);
      await sleep(POLL_MILLISECONDS);
    }
  }
  poll();
  const reply = await call(server.reply, { ...request.message, video: request.clip.path });
  isPending = false;
  return reply;
}

// Unlike `fetch`, XMLHttpRequest tells how much has been sent.
function upload(request) {
  request.showStage("uploading", 0);
  const body = new FormData();
  body.append("files", request.clip.file);
  return new Promise((resolve) => {
    const http = new XMLHttpRequest();
    http.upload.onprogress = (event) => {
      if (request.isWanted()) request.showStage("uploading", event.loaded / event.total);
      else http.abort();
    };
    http.onloadend = () => resolve(http.status === 0 ? null : http);
    http.open("POST", "gradio_api/upload");
    http.send(body);
  });
}
