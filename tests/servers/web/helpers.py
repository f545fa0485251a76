"""Visiting the pages without a browser."""

from html.parser import HTMLParser
from urllib.parse import urljoin

import httpx

from tests.support import eventually


class Page(HTMLParser):
    """A response's text, and its links and forms by what they say."""

    def __init__(self, visitor, response):
        super().__init__()
        self.response, self.status, self.html = response, response.status_code, response.text
        self.tags, self.urls, self.links, self.forms = set(), [], [], []
        self._visitor, self._words, self._label = visitor, [], None
        self.feed(self.html)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self._words.append(" " if tag in ("td", "th", "dd", "dt", "li") else "")
        if target := attributes.get("href") or attributes.get("src") or attributes.get("action"):
            self.urls.append(urljoin(str(self.response.url), target))
        if tag == "form":
            self._fields = {}
        elif tag == "input":
            self._fields[attributes["name"]] = attributes.get("value", "")
        elif tag in ("a", "button"):
            self._label, self._submits = len(self._words), attributes.get("type") != "button"

    def handle_endtag(self, tag):
        if tag == "a":
            self.links.append(("".join(self._words[self._label :]).strip(), self.urls[-1]))
        elif tag == "button" and self._submits:
            self.forms.append(("".join(self._words[self._label :]).strip(), self.urls[-1], self._fields))

    def handle_data(self, data):
        self._words.append(data)

    async def follow(self, label):
        urls = [url for text, url in self.links if text == label]
        assert urls, f"no link {label!r} in: {self.text}"
        return await self._visitor.open(urls[0])

    async def press(self, label, headers=None, **fields):
        forms = [form for form in self.forms if form[0] == label]
        assert forms, f"no button {label!r} in: {self.text}"
        _, url, usual = forms[0]
        return Page(self._visitor, await self._visitor.post(url, data=usual | fields, headers=headers))


class Visitor(httpx.AsyncClient):
    def __init__(self, app, base_url="http://127.0.0.1:8080/", **options):
        transport = httpx.ASGITransport(app)
        super().__init__(transport=transport, base_url=base_url, follow_redirects=True, **options)

    async def open(self, url="", **query):
        return Page(self, await self.get(url, params=query or None))

    async def open_when_read(self, url="", **query):
        """A slow reading gives a page that fills in by itself."""

        async def is_read():
            page = await self.open(url, **query)
            return page.status != 503 and page

        return await eventually(is_read)
