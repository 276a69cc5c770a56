const table = document.getElementById("workloads");
const headings = [...table.tHead.rows[0].cells];

// A number, a text, or null for a cell without a figure, which goes last in either direction.
function sortKey(cell) {
  const value = cell.dataset.value;
  return value === undefined ? cell.textContent : value === "" ? null : Number(value);
}

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach((each) => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...table.tBodies[0].rows].sort((...pair) => {
    const [first, second] = pair.map((row) => sortKey(row.cells[heading.cellIndex]));
    if (first === null || second === null) return (first === null) - (second === null);
    return sign * (typeof first === "number" ? first - second : first.localeCompare(second, "en", { numeric: true }));
  });
  rows.forEach((row) => table.tBodies[0].append(row));
}

for (const heading of headings.filter((each) => each.querySelector("button"))) {
  heading.addEventListener("click", () => sortBy(heading));
}
for (const link of table.querySelectorAll("a")) {
  link.addEventListener("click", () => (document.querySelector(link.hash).open = true));
}
