// The pages work without this. It shows times in the viewer's zone, and keeps the page up to date.

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const formats = {
  clock: new Intl.DateTimeFormat([], clock),
  short: new Intl.DateTimeFormat([], { ...clock, year: "numeric", month: "short", day: "numeric" }),
  long: new Intl.DateTimeFormat([], { dateStyle: "full", timeStyle: "long" }),
  offset: new Intl.DateTimeFormat("en", { timeZoneName: "longOffset" }),
};
const DAY_MS = 86_400_000;
const regions = [...document.querySelectorAll("[data-live]")];
const asServed = new Map(regions.map((region) => [region, region.innerHTML]));
const edited = new WeakSet();

function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = formats[time.dataset.style].format(new Date(time.dateTime));
  }
  for (const zone of root.querySelectorAll("[data-zone]")) {
    zone.textContent = formats.long.resolvedOptions().timeZone;
    zone.closest("form").elements.offset.value = ""; // It was served as UTC's.
  }
}

// Such as "-08:00", in the zone that the page shows.
function offsetAt(instant) {
  const name = formats.offset.formatToParts(instant).find(({ type }) => type === "timeZoneName");
  return name.value.replace("GMT", "") || "Z";
}

// Gives a typed time its offset. On the day that the clocks change, it may have none or two.
function setOffset(field) {
  field.setCustomValidity("");
  if (!field.validity.valid) return;
  const near = Date.parse(`${field.value}Z`);
  const offsets = [...new Set([near - DAY_MS, near + DAY_MS].map(offsetAt))].filter(
    (offset) => offsetAt(Date.parse(field.value + offset)) === offset,
  );
  field.form.elements.offset.value = offsets.length === 1 ? offsets[0] : "";
  if (offsets.length === 0) field.setCustomValidity("The clocks go forward then, so there is no such time.");
  if (offsets.length === 2) {
    field.setCustomValidity("The clocks go back then, so that time comes twice. Choose an earlier one, then postpone.");
  }
}

function isInUse(region) {
  const selection = getSelection();
  return (
    edited.has(region) ||
    region.querySelector("input:focus, select:focus, details[open], :active") ||
    (!selection.isCollapsed && selection.containsNode(region, true))
  );
}

// What a control is and does, to find it again in new markup.
function identify(control) {
  return control.id || control.href || `${control.tagName} ${control.form?.action}`;
}

function update(region, html) {
  if (html === asServed.get(region) || isInUse(region)) return;
  const focused = region.contains(document.activeElement) && identify(document.activeElement);
  const scrolled = region.querySelector("#body")?.scrollTop;
  asServed.set(region, html);
  region.innerHTML = html;
  localize(region);
  region.querySelector("#body")?.scrollTo(0, scrolled);
  if (focused) {
    const same = [...region.querySelectorAll("a, button, summary, pre")].find((each) => identify(each) === focused);
    region.tabIndex = -1;
    (same ?? region).focus({ preventScroll: true });
  }
}

async function refresh() {
  try {
    // Not a relative URL: fetch refuses one if the page was opened with a password in its address.
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { signal: AbortSignal.timeout(20_000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    // While the server is down, the last answer stays under the banner, dimmed.
    const isDown = response.status === 503;
    for (const region of regions) {
      if (!isDown || region.id === "notices") update(region, page.getElementById(region.id).innerHTML);
    }
    document.title = page.title;
    document.body.dataset.refresh = page.body.dataset.refresh;
    document.body.classList.toggle("stale", isDown);
    document.getElementById("offline").hidden = true;
  } catch {
    document.body.classList.add("stale");
    document.getElementById("offline").hidden = false;
  }
}

document.addEventListener("input", ({ target }) => {
  edited.add(target.closest("[data-live]"));
  if (target.name === "at") setOffset(target);
});

// A second click would be refused as out of date, and hide that the first one worked.
let submittedAt = -Infinity;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  // After Back, the browser fills the field in again with no input event.
  if (event.target.elements.at) setOffset(event.target.elements.at);
  if (!event.target.reportValidity() || event.timeStamp - submittedAt < 5000) event.preventDefault();
  else submittedAt = event.timeStamp;
});
addEventListener("pageshow", () => (submittedAt = -Infinity));

localize(document);
while (Number(document.body.dataset.refresh)) {
  await new Promise((wake) => setTimeout(wake, 1000 * document.body.dataset.refresh));
  if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  await refresh();
}
