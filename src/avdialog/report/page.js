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
const rows = [...body.rows].map(row => {
  const text = [...row.querySelectorAll("td:not(.number)")].map(cell => cell.textContent).join(" ");
  // Also with no punctuation at all, so that "tshirt" finds "t-shirt".
  return { row, text: `${wordsOf(text).join(" ")} ${plain(text).replace(/\p{P}/gu, "")}` };
});
const filters = [...document.querySelectorAll("select[data-filter]")];

function showMatching() {
  const words = wordsOf(document.querySelector("#search").value);
  for (const { row, text } of rows) {
    const passes = filters.every(filter => !filter.value || row.dataset[filter.dataset.filter] === filter.value);
    row.hidden = !(passes && words.every(word => text.includes(word)));
  }
  const shown = rows.filter(({ row }) => !row.hidden).length;
  document.querySelector("#shown").textContent = `${shown} of ${rows.length} questions`;
}
for (const control of [document.querySelector("#search"), ...filters]) control.addEventListener("input", showMatching);

let direction = -1;
document.querySelector("#sort")?.addEventListener("click", () => {
  direction = -direction;
  const score = ({ row }) => Number(row.lastElementChild.textContent);
  for (const { row } of rows.sort((a, b) => direction * (score(a) - score(b)))) body.append(row);
});

// A video plays from the start of its answer's time span.
const player = document.querySelector("#player");
body.addEventListener("click", event => {
  const button = event.target.closest(".play");
  if (!button) return;
  const caption = player.querySelector("p");
  caption.textContent = [...button.closest("tr").querySelectorAll(".said")].map(cell => cell.textContent).join(" → ");
  const media = document.createElement(button.dataset.element);
  Object.assign(media, { src: button.dataset.source, controls: true, autoplay: true });
  media.addEventListener("error", () => {
    caption.textContent = `This browser cannot play ${decodeURIComponent(button.dataset.source.split("#")[0])}, or the file has moved.`;
  });
  player.querySelector("div").replaceChildren(media);
  player.showModal();
});
player.addEventListener("close", () => player.querySelector("div").replaceChildren());
