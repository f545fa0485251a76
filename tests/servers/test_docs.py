"""The manual's code runs, and its links lead somewhere."""

import ast
import asyncio
import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
import types

import pytest

from mqdelay import Client, Unsupported
from mqdelay._model.durations import format_ms
from tests.support import ROOT, eventually

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for _, block in found]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=name_of)
@pytest.mark.targets("rabbitmq-4.3")
async def test_python_blocks_run(page, site, monkeypatch):
    monkeypatch.setenv("MQDELAY_URL", site.url)
    monkeypatch.chdir(site.folder)
    module = types.ModuleType("app")  # The tutorial imports its first block by this name.
    monkeypatch.setitem(sys.modules, "app", module)
    for block in blocks(page, "python"):
        if excerpt := re.match(r"# from (\S+)\n", block):
            lines = [line.strip() for line in (ROOT / excerpt[1]).read_text().splitlines()]
            assert "\n".join(line.strip() for line in block.splitlines()[1:]) in "\n".join(lines)
        elif running := eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module)):
            await running
    for name, test in list(vars(module).items()):
        if name.startswith("test_"):
            await (test() if inspect.iscoroutinefunction(test) else asyncio.to_thread(test))


@pytest.mark.targets("rabbitmq-4.3", "sqlite")
def test_the_readmes_program_prints_what_it_says(site):
    [program], [promised] = blocks(README, "python"), blocks(README, "text")
    environment = os.environ | {"MQDELAY_URL": site.url}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == promised


@pytest.mark.targets("rabbitmq-4.3", "sqlite")
async def test_the_tutorials_commands_run(site):
    tutorial = ROOT / "docs/tutorial.md"
    for name, program in zip(("app.py", "shop.py"), blocks(tutorial, "python"), strict=False):
        (site.folder / name).write_text(program)
    run, *commands = (
        [sys.executable, *(words[1:] if words[0] == "python" else ["-m", *words])]
        for words in map(shlex.split, "".join(blocks(tutorial, "sh")).splitlines())
        if words[0] != "export"
    )
    where = {"cwd": site.folder, "env": os.environ | {"MQDELAY_URL": site.url}}
    output = site.folder / "output"
    with output.open("w") as stdout, subprocess.Popen(run, stdout=stdout, **where) as worker:
        try:
            printed = [
                await asyncio.to_thread(subprocess.check_output, command, text=True, **where)
                for command in commands
            ]
            await eventually(lambda: output.read_text().count("\n") == 2)
        finally:
            worker.terminate()
    assert worker.returncode == 0
    assert printed[1] == blocks(tutorial, "text")[0]
    assert sorted(output.read_text().splitlines()) == ["order 7 expired", "order 9 expired"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("examples/*/README.md"))], ids=name_of
)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    names = [page.relative_to(index.parent) for page in PAGES[1:] if page != index]
    assert [name for name in names if f"({name})" not in index.read_text()] == []


def test_the_table_of_backends_says_what_they_declare():
    rows = re.findall(
        r"^\|.*?\| `(\w+://.*?)` \| (.*) \|$", (ROOT / "docs/reference/backends.md").read_text(), re.MULTILINE
    )
    assert {url.partition(":")[0] for url, _ in rows} == {
        "amqp",
        "rocketmq",
        "redis",
        "postgresql",
        "sqlite",
        "memory",
    }
    for url, cells in rows:
        backend = Client(url)._session.backend
        declared = backend.guarantees
        try:
            keyed = backend.keys and format_ms(declared.max_keyed_delay_ms)
        except Unsupported:
            keyed = "no keys"
        limits = [format_ms(declared.precision_ms), format_ms(declared.max_delay_ms), keyed]
        assert cells.split(" | ") == ["yes" if declared.durable else "no", *limits], url


def test_the_pages_that_code_names_exist():
    files = [
        file for pattern in ("*.py", "*.yaml", "*.js", "*.java") for file in ROOT.glob(f"[a-z]*/**/{pattern}")
    ]
    sources = [file.read_text() for file in files if "node_modules" not in file.parts]
    named = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source)}
    assert "docs/tutorial.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []
