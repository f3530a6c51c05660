// Unpacks what `report/page` wrote: gzipped JSON, whose tables are columns of differences.

/** @param {string} id */
async function unpack(id) {
  const text = atob(document.getElementById(id)?.textContent ?? "");
  const packed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) packed[index] = text.charCodeAt(index);
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** @type {[Page, PackedRun[]]} */
export const [page, packedRuns] = await Promise.all([unpack("page"), unpack("runs")]);

/** Stands in a table for a figure that is unknown, or for something that never happened. */
export const NONE = -1;

/** @param {number[]} differences */
export function column(differences) {
  const values = new Float64Array(differences);
  for (let index = 1; index < values.length; index++) values[index] += values[index - 1];
  return values;
}

/** @type {<Row>(table: Packed<Row>) => Row[]} */
export const rowsOf = (table) => {
  const names = Object.keys(table);
  const columns = Object.values(table).map(column);
  return Array.from(columns[0], (_, index) => {
    /** @type {any} */
    const row = {};
    for (let each = 0; each < names.length; each++) row[names[each]] = columns[each][index];
    return row;
  });
};
