import re
import runpy
from pathlib import Path

import pytest
import torch

from slimgrad._native import _C

ROOT = Path(__file__).parents[2]
SNIPPETS = runpy.run_path(str(ROOT / "tools/doc_snippets.py"))["snippets"]("python")


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name):
    batch = torch.randn(32, 64)
    exec(compile(SNIPPETS[name], name, "exec"), {"model": torch.nn.Linear(64, 64), "batch": batch, "data": [batch] * 2})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([\w/.]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_count_of_replayed_operators_is_current():
    assert f"\n{len(_C.scope.replayable_operators())} operators are replayed" in (ROOT / "docs/promise.md").read_text()
