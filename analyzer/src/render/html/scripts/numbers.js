// Arithmetic on lists, and numbers as people read them.

/** @type {(value: number, low: number, high: number) => number} */
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {Iterable<number>} values */
export const highest = (values) => {
  let most = 0;
  for (const value of values) most = Math.max(most, value);
  return most;
};

/**
 * How many of the ascending values are below `limit`.
 * @type {(values: ArrayLike<number>, limit: number) => number}
 */
export const countBelow = (values, limit) => {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < limit) low = middle + 1;
    else high = middle;
  }
  return low;
};

/**
 * The index of the last of the ascending whole numbers that is not above `limit`, or else 0.
 * @type {(values: ArrayLike<number>, limit: number) => number}
 */
export const lastUpTo = (values, limit) => Math.max(0, countBelow(values, Math.floor(limit) + 1) - 1);

/** @param {number} number */
export const count = (number) => number.toLocaleString("en-US");

/** @type {(number: number, noun: string) => string} */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @type {(part: number, whole: number) => string} */
export const percent = (part, whole) => `${whole > 0 ? Math.round((100 * part) / whole) : 0}%`;

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @type {(size: number | null) => string} */
export const bytes = (size) => {
  if (size === null) return "unknown";
  if (size < 0) return `−${bytes(-size)}`;
  const power = clamp(Math.floor(Math.log2(size || 1) / 10), 0, 4);
  const digits = [0, 1, 1, 2, 2][power];
  const scaled = (size / 1024 ** power) * 10 ** digits;
  // A tie goes to the even digit, as it does in the figures that `explain` prints.
  const rounded = scaled % 2 === 0.5 ? Math.floor(scaled) : Math.round(scaled);
  return `${(rounded / 10 ** digits).toFixed(digits)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
};

/** @param {number} ns */
export const duration = (ns) => {
  const seconds = Math.floor(ns / 1e9);
  if (ns < 1e3) return `${Math.round(ns)} ns`;
  if (ns < 1e6) return `${(ns / 1e3).toFixed(0)} µs`;
  if (ns < 1e9) return `${(ns / 1e6).toFixed(1)} ms`;
  if (seconds < 120) return `${(ns / 1e9).toFixed(2)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
};

/**
 * A time since recording began. The default of microseconds tells neighbouring events apart.
 * @type {(ns: number, digits?: number) => string}
 */
export const instant = (ns, digits = 6) => {
  const whole = Math.floor(ns / 1e9);
  const fraction =
    digits > 0
      ? `.${String(Math.floor(ns % 1e9))
          .padStart(9, "0")
          .slice(0, digits)}`
      : "";
  if (whole < 120) return `${whole}${fraction} s`;
  const [minutes, seconds] = [Math.floor(whole / 60) % 60, whole % 60].map((part) => String(part).padStart(2, "0"));
  return `${Math.floor(whole / 3600)}:${minutes}:${seconds}${fraction}`;
};
