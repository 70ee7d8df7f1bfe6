"""The page as a browser sees it."""

import collections
import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import slimgrad

NAMES = ['<img src=x onerror="alert(1)">', "</td></table><script>alert(1)</script>", "' &amp; \" <!--", "größe 层"]

# It looks at the page from a frame around it, since the page itself allows no script.
INSPECTOR = """<pre id="out"></pre><iframe src="page.html" width="1200" height="900" onload="
const page = this.contentDocument;
const all = selector => [...page.querySelectorAll(selector)];
const box = shape => { const { x, y, width, height } = shape.getBBox(); return { x, y, width, height }; };
out.textContent = JSON.stringify({
  tags: all('body *').map(element => element.localName),
  links: all('[src], [href]').length,
  modules: all('#modules td:first-child').map(cell => cell.textContent),
  tensors: all('#tensors tr').slice(1).map(row => [...row.cells].map(cell => cell.textContent)),
  budgets: all('#budgets td:first-child').map(cell => cell.textContent),
  dots: all('#forecasts circle').length,
  layers: Object.fromEntries(all('#timeline polygon').map(shape => [shape.getAttribute('class'), box(shape)])),
  labels: all('#timeline text').map(text => text.textContent),
  advice: page.getElementById('advice').textContent,
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
});"></iframe>"""


def seen_in_browser(report, folder):
    browser = shutil.which("chromium")
    if browser is None:
        assert not os.environ.get("CI"), "chromium is not installed"
        pytest.skip("chromium is not installed")
    report.save_html(folder / "page.html")
    (folder / "inspector.html").write_text(INSPECTOR)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, *flags, *offline, f"--user-data-dir={folder / 'browser'}", (folder / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', dom, re.S)[1]))


def test_page_in_a_browser(tmp_path):
    layers = collections.OrderedDict()
    for index, name in enumerate(NAMES * 3):
        layers[f"linear{index}"] = nn.Linear(256, 256)
        layers[f"{name}{index}"] = nn.Tanh()
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters())

    batch = torch.randn(1024, 256)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    report = slimgrad.profile(step, model=model, optimizer=optimizer)
    page = seen_in_browser(report, tmp_path)

    assert sorted(page["modules"]) == sorted(name for name in layers if not name.startswith("linear"))
    assert [(row[0], row[4]) for row in page["tensors"]] == [(saved.module, saved.treatment) for saved in report.saved]
    assert not {"img", "script"} & set(page["tags"]) and page["links"] == 0
    assert page["advice"] == report.advice
    assert not page["overflows"]

    assert (page["budgets"][0], page["budgets"][-1]) == ("none", "min")
    assert len(page["budgets"]) == len(report.forecasts) == page["dots"] - 1
    assert "optimiser step" in page["labels"]
    fixed = report.weight_bytes + report.optimizer_bytes
    pixels_per_byte = page["layers"]["activations"]["height"] / (
        fixed + report.gradient_bytes + report.activation_bytes
    )
    for layer, top in ("weights", report.weight_bytes), ("state", fixed), ("gradients", fixed + report.weight_bytes):
        assert page["layers"][layer]["height"] == pytest.approx(top * pixels_per_byte, abs=0.3), layer


@pytest.mark.parametrize("operators", [0, 3000])
def test_page_stays_small_and_finite(tmp_path, operators):
    def step():
        x = torch.ones(8, requires_grad=True)
        for _ in range(operators):
            x = x.sin()
        if operators:
            x.sum().backward()

    slimgrad.profile(step).save_html(str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert len(page) < 150_000
    assert not re.search(r"\b(nan|inf)\b", page)
