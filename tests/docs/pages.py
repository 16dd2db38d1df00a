"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
README_REPOSITORY = "bartowski/SmolLM2-135M-Instruct-GGUF"
README_FILE = "SmolLM2-135M-Instruct-Q4_K_M.gguf"


def blocks(page):
    """The language and the code of each example. An indented block, or one with no language, is only shown."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(code):
    return [line for line in code.replace("\\\n", " ").splitlines() if line.strip() and not line.startswith("#")]
