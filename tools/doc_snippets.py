"""Finds the code blocks of the README and the docs: python tools/doc_snippets.py OUT.cpp writes the C++ ones as tests.

A block may use `model`, `batch` and `data` without defining them.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

CPP_HEAD = """#include <gtest/gtest.h>
#include <slimgrad/slimgrad.h>
#include <torch/torch.h>

using namespace slimgrad::literals;
"""
CPP_TEST = """
TEST(Docs, {name}) {{
  torch::nn::Linear model(64, 64);
  const auto batch = torch::randn({{32, 64}});
  const auto snippet = [&] {{
{code}
  }};
  EXPECT_NO_THROW(snippet());
}}
"""


def snippets(language: str) -> dict[str, str]:
    """By names such as "budgets_2", or by the name in a comment such as <!-- snippet: name --> on the line before."""
    block = re.compile(rf"^(?:<!-- snippet: (\w+) -->\n)?```{language}\n(.*?)^```", re.M | re.S)
    return {
        name or f"{page.stem}_{number}": code
        for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
        for number, (name, code) in enumerate(block.findall(page.read_text()), 1)
    }


if __name__ == "__main__":
    tests = [CPP_TEST.format(name=name, code=code) for name, code in snippets("cpp").items()]
    Path(sys.argv[1]).write_text(CPP_HEAD + "".join(tests))
