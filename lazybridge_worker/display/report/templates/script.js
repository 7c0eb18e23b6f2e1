const [search, shown, dialog, trace, none] = ["search", "shown", "dialog", "trace", "none"].map((id) => document.getElementById(id));
const rows = [...document.querySelectorAll("#rows tbody")];
const texts = new Map();
let opened;

function textOf(row) {
  if (!texts.has(row)) {
    const parts = [row.querySelector("button"), ...row.querySelectorAll(".text"), ...traceOf(row).querySelectorAll(".text")];
    texts.set(row, parts.map((part) => part.textContent).join("\n").toLowerCase());
  }
  return texts.get(row);
}

function traceOf(row) {
  return row.querySelector("template").content;
}

function filter() {
  const kind = document.querySelector("[name=kind]:checked").value;
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    row.hidden = !row.dataset.kinds.split(" ").includes(kind) || !words.every((word) => textOf(row).includes(word));
  }
  const count = rows.filter((row) => !row.hidden).length;
  shown.textContent = `${count.toLocaleString("en")} of ${rows.length.toLocaleString("en")} shown`;
  none.hidden = count > 0;
}

function firstShown() {
  return rows.find((row) => !row.hidden);
}

function beside(row, step) {
  const listed = rows.filter((each) => !each.hidden || each === row);
  return listed[listed.indexOf(row) + step];
}

function show(row) {
  if (!row) return;
  opened = row;
  trace.replaceChildren(traceOf(row).cloneNode(true));
  if (!dialog.open) dialog.showModal();
  trace.scrollTop = 0;
  trace.focus();
}

search.addEventListener("input", filter);
document.getElementById("kinds").addEventListener("change", filter);
dialog.addEventListener("close", () => opened.querySelector("button").focus());

document.addEventListener("click", ({ target }) => {
  const { row, step } = target.closest("button")?.dataset ?? {};
  if (row) show(document.getElementById(`row-${row}`));
  else if (step) show(beside(opened, Number(step)));
  else if (target === dialog || target.id === "close") dialog.close();
  else if (getSelection().isCollapsed) show(target.closest("#rows tbody"));
});

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey && event.key !== "/") return;
  const row = event.target.closest("#rows tbody");
  const step = (dialog.open ? { ArrowLeft: -1, ArrowRight: 1 } : { ArrowUp: -1, ArrowDown: 1 })[event.key];
  if (step && dialog.open) show(beside(opened, step));
  else if (step && row) beside(row, step)?.querySelector("button").focus();
  else if (event.target === search && event.key === "ArrowDown") firstShown()?.querySelector("button").focus();
  else if (event.target === search && event.key === "Enter") show(firstShown());
  else if (event.key === "/" && !dialog.open && event.target !== search) search.focus();
  else return;
  event.preventDefault();
});

addEventListener("pageshow", filter); // a reload keeps what was typed
