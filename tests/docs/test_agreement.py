"""What the manual quotes is what the code has."""

import ast
import re

import qx
import qx.quantizing
from tests.docs.pages import PAGES, ROOT


def test_each_error_under_troubleshooting_is_one_that_qx_gives():
    sources = [ROOT / "setup.py", *ROOT.glob("quant_methods/**/*.py"), *ROOT.glob("integrations/**/*.py")]
    texts = [path.read_text() for path in ROOT.glob("quant_methods/**/*.cpp")]
    for path in sources:
        constants = (node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant))
        texts += [value for value in constants if isinstance(value, str)]
    everything = "\n".join(texts)
    errors = re.findall(r"^### `(.*)`$", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert errors
    assert [part for error in errors for part in error.split(" … ") if part not in everything] == []


def test_the_api_page_lists_the_public_names_and_each_is_documented():
    listed = re.findall(r"^::: (.*)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    modules = qx, qx.quantizing
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    assert sorted(listed) == sorted(public)
    assert [name for name, value in public.items() if not re.search("Example:|Attributes:", value.__doc__)] == []


def test_each_make_target_in_the_manual_exists():
    makefiles = "\n".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))
    targets = {name for rule in re.findall(r"^([\w -]+):(?!=)", makefiles, re.MULTILINE) for name in rule.split()}
    manual = "\n".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"(?:^ *|`)make ([a-z][\w-]*)", manual, re.MULTILINE))
    assert named and named <= targets
