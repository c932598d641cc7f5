// Number, text and time formatting.

export const formatInteger = (value) => value.toLocaleString("en");

export const formatCount = (itemCount, singular, plural = `${singular}s`) =>
  `${formatInteger(itemCount)} ${itemCount === 1 ? singular : plural}`;

export const formatPercent = (value) => value?.toFixed(1) ?? "–";

/** Format `value` with at most three significant digits. */
export const formatSignificantDigits = (value) => String(Number(value.toPrecision(3)));

export const capitaliseText = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function formatDuration(seconds) {
  const totalSeconds = Math.max(0, Math.round(seconds));
  const minutes = Math.floor(totalSeconds / 60);
  const hours = Math.floor(totalSeconds / 3600);
  const days = Math.floor(totalSeconds / 86400);
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${totalSeconds % 60} s` : `${totalSeconds} s`;
}

/** Format the duration between two ISO 8601 timestamps. `endTime` defaults to the current time. */
export const formatElapsedTime = (startTime, endTime) =>
  formatDuration(((endTime ? Date.parse(endTime) : Date.now()) - Date.parse(startTime)) / 1000);

/** Format an ISO 8601 `timestamp` in local time. The current year is omitted. */
export function formatTimestamp(timestamp) {
  const date = new Date(timestamp);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const options = { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return date.toLocaleString(undefined, { ...options, hourCycle: "h23" });
}

export function formatBytes(byteCount) {
  const exponent = Math.min(3, Math.floor(Math.log10(byteCount || 1) / 3));
  const unit = ["B", "kB", "MB", "GB"][exponent];
  return `${formatSignificantDigits(byteCount / 1000 ** exponent)} ${unit}`;
}
