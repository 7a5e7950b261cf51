const byName = new Intl.Collator("en", { numeric: true }).compare;

function compareCells(a, b) {
  if (a.dataset.value === undefined) return byName(a.textContent, b.textContent);
  const [x, y] = [a, b].map((cell) => Number(cell.dataset.value.replace("inf", "Infinity")));
  return (x > y) - (x < y);
}

for (const heading of document.querySelectorAll("table.sortable thead th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const column = heading.cellIndex;
    const rows = [...body.rows].sort((a, b) => sign * compareCells(a.cells[column], b.cells[column]));
    for (const row of rows) body.append(row);
  });
}
