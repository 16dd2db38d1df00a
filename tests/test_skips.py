import pytest

pytest_plugins = ["pytester"]

TESTS = """
import pytest

def test_absent_hardware():
    pytest.skip("needs a GPU")

def test_absent_package():
    pytest.importorskip("no_such_package")
"""


@pytest.mark.parametrize(("ci", "outcomes"), [("true", {"skipped": 1, "failed": 1}), ("", {"skipped": 2})])
def test_only_absent_hardware_excuses_a_skip_in_ci(pytester, monkeypatch, ci, outcomes):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(TESTS)
    pytester.runpytest("-p", "tests.skips").assert_outcomes(**outcomes)
