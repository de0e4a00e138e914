// Links to the sections.
for (const heading of document.querySelectorAll("h2")) {
  const link = document.createElement("a");
  link.href = `#${heading.id}`;
  link.textContent = heading.textContent;
  document.querySelector("nav").append(link);
}

// The search finds rows that have all its words, in any order and whatever their punctuation.
const plain = text => text.toLowerCase().normalize("NFKC").replace(/\s*['’]\s*(?=(s|t|d|m|re|ve|ll)\b)/g, "");
const wordsOf = text => plain(text).split(/[^\p{L}\p{M}\p{N}]+/u).filter(Boolean);
const body = document.querySelector("#questions tbody");
const rows = [...body.rows].map((row, position) => {
  const searched = row.cloneNode(true);
  for (const number of searched.querySelectorAll(".number")) number.remove();
  const text = [...searched.cells].map(cell => cell.textContent).join(" ");
  const video = plain(row.cells[0].dataset.video);
  // Also with no punctuation at all, so that "tshirt" finds "t-shirt".
  return { row, position, video, text: `${wordsOf(text).join(" ")} ${plain(text).replace(/\p{P}/gu, "")}` };
});
const filters = [...document.querySelectorAll("select[data-filter]")];

// A file's name or path, such as clips/a.mp4, stands for the video of just that name.
const FILE_NAME = new RegExp(`(?:\\S*[\\\\/]|["'])?(\\S+)\\.(?:${FILE_SUFFIXES.map(suffix => suffix.slice(1)).join("|")})\\b`);

function hasFile({ video, text }, [file, name]) {
  const key = /^\d+$/.test(name) ? name.replace(/^0+/, "") : name; // as in video_key
  return video === key || video.endsWith(` ${name}`) || text.includes(wordsOf(file).join(" "));
}

// While one dialog is shown, all its turns are, whatever the search and the filters say.
const allDialogs = document.querySelector("#all-dialogs");

function showMatching(dialog = null) {
  const search = plain(document.querySelector("#search").value);
  const file = search.match(FILE_NAME);
  const words = wordsOf(search.replace(FILE_NAME, " "));
  for (const entry of rows) {
    const { row, text } = entry;
    const passes = filters.every(filter => !filter.value || row.dataset[filter.dataset.filter] === filter.value);
    const matches = passes && (!file || hasFile(entry, file)) && words.every(word => text.includes(word));
    row.hidden = dialog ? row.dataset.dialog !== dialog : !matches;
  }
  if (allDialogs) allDialogs.hidden = !dialog;
  const shown = rows.filter(({ row }) => !row.hidden).length;
  document.querySelector("#shown").textContent = `${shown} of ${rows.length} questions`;
}
for (const control of [document.querySelector("#search"), ...filters]) {
  control.addEventListener("input", () => showMatching());
}
allDialogs?.addEventListener("click", () => showMatching());
body.addEventListener("click", event => {
  const turn = event.target.closest(".turn");
  if (!turn) return;
  for (const { row } of rows.sort((a, b) => a.position - b.position)) body.append(row);
  showMatching(turn.closest("tr").dataset.dialog);
  document.querySelector("#to-questions").scrollIntoView();
});

let direction = -1;
document.querySelector("#sort")?.addEventListener("click", () => {
  direction = -direction;
  const score = ({ row }) => Number(row.lastElementChild.textContent);
  for (const { row } of rows.sort((a, b) => direction * (score(a) - score(b)))) body.append(row);
});

// Files may have moved since the page was written. A page on disk can only find out by trying to play them.
const MOST_TRIED = 24;
const moved = document.querySelector("#moved");
const pathOf = button => decodeURIComponent(button.dataset.source.split("#")[0]).replace(/^\.\//, "");

function showMoved(button) {
  const problem = `${pathOf(button)} cannot be opened, so it has probably moved`;
  if (moved.hidden) moved.firstElementChild.textContent = `Videos are missing: ${problem}`;
  moved.hidden = false;
  return `${problem}.`;
}

// A missing file and a strange format give one error. For a file that is there, its text is empty or names a decoder.
function isGone(button) {
  return new Promise(resolve => {
    const video = document.createElement("video");
    video.onerror = () => resolve(!/^$|demux|decode/i.test(video.error.message));
    video.onloadedmetadata = () => resolve(false);
    Object.assign(video, { preload: "metadata", src: button.dataset.source });
  });
}

async function lookForMoved() {
  const buttons = [...new Map([...body.querySelectorAll(".play")].map(button => [pathOf(button), button])).values()];
  const step = Math.ceil(buttons.length / MOST_TRIED);
  for (let index = 0; index < buttons.length && moved.hidden; index += step) {
    if (await isGone(buttons[index])) showMoved(buttons[index]);
  }
  moved.dataset.checked = "true";
}
lookForMoved();

// A video plays from the start of its answer's time span.
const player = document.querySelector("#player");
body.addEventListener("click", event => {
  const button = event.target.closest(".play");
  if (!button) return;
  const caption = player.querySelector("p");
  caption.textContent = [...button.closest("tr").querySelectorAll(".said")].map(cell => cell.textContent).join(" → ");
  const media = document.createElement(button.dataset.element);
  Object.assign(media, { src: button.dataset.source, controls: true, autoplay: true });
  media.addEventListener("error", async () => {
    media.remove();
    caption.textContent = (await isGone(button)) ? showMoved(button) : `This browser cannot play ${pathOf(button)}.`;
  });
  player.querySelector("div").replaceChildren(media);
  player.showModal();
});
player.addEventListener("close", () => player.querySelector("div").replaceChildren());
