// The time that a player's position gives a question, and how times are written.

// The seconds at which a question is asked, or null for the whole video: before it has begun, and once it has ended.
function positionOf(player) {
  const isAtStart = player.paused && player.currentTime === 0;
  if (isAtStart || player.ended) return null;
  // Fine enough for the very frame, and the same again after a jump to it, which a browser makes a little inexactly.
  return Math.round(player.currentTime * 1000) / 1000;
}

// Such as 0:07, 12:30.5 or 1:02:03.
function asClock(seconds) {
  const tenths = Math.round(seconds * 10);
  const hours = Math.floor(tenths / 36000);
  const minutes = Math.floor(tenths / 600) % 60;
  const rest = (tenths % 600) / 10;
  const padded = (number) => (number < 10 ? `0${number}` : number);
  return hours ? `${hours}:${padded(minutes)}:${padded(rest)}` : `${minutes}:${padded(rest)}`;
}

// In whole seconds, as the player itself shows it.
function atPosition(seconds) {
  return `at ${asClock(Math.floor(seconds))}`;
}
