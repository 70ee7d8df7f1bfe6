import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch

import slimgrad

ROOT = Path(__file__).parents[2]
SNIPPETS = runpy.run_path(str(ROOT / "tools/doc_snippets.py"))["snippets"]("python")


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name):
    batch = torch.randn(32, 64)
    exec(compile(SNIPPETS[name], name, "exec"), {"model": torch.nn.Linear(64, 64), "batch": batch, "data": [batch] * 2})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page_for_users_and_they_are_few():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
    assert set(re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text(), re.M)) == pages
    assert len(pages) <= 10


def test_reference_has_every_public_name():
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", (ROOT / "docs/reference.md").read_text()))))
    found = pkgutil.walk_packages(slimgrad.__path__, "slimgrad.")
    modules = [pkgutil.resolve_name(module.name) for module in found if "._" not in module.name]
    names = {name.removeprefix("MemSave") for module in (slimgrad, *modules) for name in module.__all__}
    assert (names | {module.__name__.rpartition(".")[2] for module in modules}) - documented == set()
