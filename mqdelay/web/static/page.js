// The pages work without this. It shows times in the viewer's zone, and keeps the page up to date.

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const formats = {
  clock: new Intl.DateTimeFormat([], clock),
  short: new Intl.DateTimeFormat([], { ...clock, year: "numeric", month: "short", day: "numeric" }),
  long: new Intl.DateTimeFormat([], { dateStyle: "full", timeStyle: "long" }),
  wall: new Intl.DateTimeFormat("en-GB", { timeStyle: "short" }),
};
const regions = [...document.querySelectorAll("[data-live]")];
const asServed = new Map(regions.map((region) => [region, region.innerHTML]));
const edited = new WeakSet();

function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = formats[time.dataset.style].format(new Date(time.dateTime));
  }
  for (const zone of root.querySelectorAll("[data-zone]")) {
    zone.textContent = formats.long.resolvedOptions().timeZone;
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
  if (target.name === "at") {
    const at = new Date(target.value);
    target.form.elements.instant.value = target.value && at.toISOString();
    const isSkipped = target.value && formats.wall.format(at) !== target.value.split("T")[1].slice(0, 5);
    target.setCustomValidity(isSkipped ? "The clocks go forward then, so there is no such time." : "");
  }
});

// A second click would be refused as out of date, and hide that the first one worked.
let submittedAt = -Infinity;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.timeStamp - submittedAt < 5000) event.preventDefault();
  else submittedAt = event.timeStamp;
});
addEventListener("pageshow", () => (submittedAt = -Infinity));

localize(document);
while (Number(document.body.dataset.refresh)) {
  await new Promise((wake) => setTimeout(wake, 1000 * document.body.dataset.refresh));
  if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  await refresh();
}
