// The pages work without this. It shows times in the viewer's zone, keeps the page up to date, and sends forms
// without leaving the page.

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const formats = {
  clock: new Intl.DateTimeFormat([], clock),
  short: new Intl.DateTimeFormat([], { ...clock, year: "numeric", month: "short", day: "numeric" }),
  long: new Intl.DateTimeFormat([], { dateStyle: "full", timeStyle: "long" }),
  offset: new Intl.DateTimeFormat("en", { timeZoneName: "longOffset" }),
};
const DAY_MS = 86_400_000;
const CHECK_SECONDS = 5;
const CONTROLS = "a, button, summary, input, select, pre";
const NO_ANSWER = "The web server did not answer. The change may or may not have been made, so look before you try again.";
const RETURNING = "mqdelay returning";
const main = document.getElementById("main");
const regions = [...document.querySelectorAll("[data-live]")];
const asServed = new Map(regions.map((region) => [region, region.innerHTML]));
const edited = new WeakSet();
let [isLoggedIn, isSending] = [true, false];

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

// What a control is and does, to find it again in new markup.
function identify(control) {
  if (control.matches("details")) return identify(control.querySelector("form"));
  const action = (control.form ?? control).getAttribute("action");
  return control.id || control.getAttribute("href") || `${control.tagName} ${action} ${control.name}`;
}

function find(identity) {
  return [...main.querySelectorAll(CONTROLS)].find((control) => identify(control) === identity);
}

function placeOf(control) {
  const { x, y } = control?.getBoundingClientRect() ?? {};
  return `${Math.round(x)} ${Math.round(y)}`;
}

// Shows the new markup of some regions, unless that would move what is pointed at, or remove what has the focus.
function update(markup) {
  const changed = regions.filter((region) => markup.get(region) !== asServed.get(region));
  const selection = getSelection();
  const isBusy = (region) =>
    region.querySelector(":active") || (!selection.isCollapsed && selection.containsNode(region, true));
  if (changed.length === 0) return true;
  if (changed.some(isBusy)) return false;

  const pointed = [...main.querySelectorAll(`:is(a, button, summary):hover`)].map((it) => [identify(it), placeOf(it)]);
  const focused = main.contains(document.activeElement) && document.activeElement.matches(CONTROLS);
  const focus = focused && identify(document.activeElement);
  const typed = [...main.querySelectorAll("input[id], select[id]")].filter((it) => edited.has(it) || it.id === focus);
  const opened = [...main.querySelectorAll("details[open]")].map(identify);
  const [top, bodyTop] = [scrollY, document.getElementById("body")?.scrollTop];

  function show(source) {
    for (const region of changed) {
      region.innerHTML = source.get(region);
      localize(region);
    }
    for (const field of typed.filter((it) => !it.isConnected)) document.getElementById(field.id)?.replaceWith(field);
    for (const details of main.querySelectorAll("details")) details.open = opened.includes(identify(details));
    document.getElementById("body")?.scrollTo(0, bodyTop);
    if (focus) find(focus)?.focus({ preventScroll: true });
    if (pointed.length) scrollTo(scrollX, top);
  }

  show(markup);
  // A field is no danger to anyone, so it may go along with its message.
  const hasLostFocus = focus && !find(focus) && !typed.some((field) => field.id === focus);
  if (hasLostFocus || pointed.some(([identity, place]) => placeOf(find(identity)) !== place)) {
    show(asServed);
    return false;
  }
  for (const region of changed) asServed.set(region, markup.get(region));
  return true;
}

// Not a relative URL: fetch refuses one if the page was opened with a password in its address.
function ask(target, options) {
  const url = new URL(target, location.origin + location.pathname + location.search);
  return fetch(url, { redirect: "manual", signal: AbortSignal.timeout(60_000), ...options });
}

function parse(html) {
  return new DOMParser().parseFromString(html, "text/html");
}

function setBanner(id, ...notices) {
  const banner = document.getElementById(id);
  const words = notices.map((notice) => notice.textContent).join();
  if (banner.dataset.words === words) return; // A screen reader would say it again.
  banner.dataset.words = words;
  banner.replaceChildren(...notices);
  localize(banner);
}

function endLogin() {
  isLoggedIn = false;
  for (const part of [...regions, document.getElementById("banners")]) part.replaceChildren();
  document.title = "Log in again · mqdelay";
  document.getElementById("logged-out").hidden = false;
}

async function refresh() {
  const isLive = Number(document.body.dataset.refresh) > 0;
  let [isOffline, isDown] = [false, false];
  try {
    // A page that is not live must still notice that its login has ended, or that its server has gone.
    const response = await ask(isLive ? "" : "static/icon.svg", { signal: AbortSignal.timeout(20_000) });
    if (response.type === "opaqueredirect" || [401, 403, 429].includes(response.status)) return endLogin();
    if (isLive) {
      const page = parse(await response.text());
      const markup = new Map(regions.map((region) => [region, page.getElementById(region.id).innerHTML]));
      // While the server is down, the last answer stays, dimmed.
      isDown = response.status === 503 && document.getElementById("content").childElementCount > 0;
      setBanner("outage", ...(isDown ? page.querySelectorAll("#notices > p") : []));
      const isShown = !isDown && update(markup);
      document.getElementById("held").hidden = isDown || isShown;
      if (isShown) [document.title, document.body.dataset.refresh] = [page.title, page.body.dataset.refresh];
    } else isOffline = !response.ok;
  } catch {
    isOffline = true;
  }
  if (!isLoggedIn) return;
  document.getElementById("offline").hidden = !isOffline;
  document.body.classList.toggle("stale", isOffline || isDown);
}

// A list is the same list whatever was just done on it.
function viewName() {
  const query = new URLSearchParams(location.search);
  for (const name of ["operation", "cancelled", "ran", "done", "resumed"]) query.delete(name);
  return `${location.pathname}?${[...query].filter(([, value]) => value).sort()}`;
}

// A form that fails leaves the page as it is, with all that was typed.
async function send(form) {
  const notice = Object.assign(document.createElement("p"), { className: "notice bad" });
  setBanner("refusal");
  form.ariaBusy = "true";
  try {
    const body = new URLSearchParams(new FormData(form));
    const headers = { "X-Mqdelay-Script": "1" };
    const response = await ask(form.getAttribute("action"), { method: "POST", body, headers });
    if (response.status === 204) {
      sessionStorage.setItem(RETURNING, "1");
      return location.assign(response.headers.get("Location").split("#")[0]);
    }
    const page = parse(await response.text());
    notice.textContent = response.status < 500 ? page.body.textContent : NO_ANSWER;
    setBanner("refusal", page.querySelector("#notices > p") ?? notice);
  } catch {
    notice.textContent = NO_ANSWER;
    setBanner("refusal", notice);
  }
  form.ariaBusy = null;
  isSending = false;
  await refresh();
}

document.addEventListener("input", ({ target }) => {
  edited.add(target);
  if (target.name === "at") setOffset(target);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  // After Back, the browser fills the field in again with no input event.
  if (form.elements.at) setOffset(form.elements.at);
  // A second click would be refused as out of date, and hide that the first one worked.
  if (isSending || !form.reportValidity()) return;
  isSending = true;
  send(form);
});

document.addEventListener("click", ({ target }) => {
  if (target.id === "dismiss") setBanner("refusal");
  if (target.closest("[data-back], #held a")) sessionStorage.setItem(RETURNING, "1");
});
addEventListener("pagehide", () => sessionStorage.setItem(viewName(), scrollY));
addEventListener("pageshow", ({ persisted }) => {
  isSending = false;
  // After Back, a search box must say what chose this list, and not what was typed to leave it.
  if (persisted) document.querySelector("form[role=search]")?.reset();
  if (persisted) refresh();
  if (sessionStorage.getItem(RETURNING)) scrollTo(0, sessionStorage.getItem(viewName()));
  sessionStorage.removeItem(RETURNING);
});

localize(document);
while (isLoggedIn) {
  await new Promise((wake) => setTimeout(wake, 1000 * (Number(document.body.dataset.refresh) || CHECK_SECONDS)));
  if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  if (isLoggedIn && !isSending) await refresh();
}
