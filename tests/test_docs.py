"""The docs' code, their commands and the examples run as written, with a tiny model in the place of SmolLM2."""

import re
import shlex

import pytest

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.training.mlm import config
from tests.chat.reference import SHIPPED
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("arrowfeed ")]


def named(paths):
    return [pytest.param(path, id=path.name) for path in paths]


@pytest.fixture(autouse=True)
def _unpatched_afterwards(in_a_checkout, monkeypatch):
    monkeypatch.setattr(config, "_types", dict(config._types))
    yield
    arrowfeed.disable()


@pytest.mark.parametrize("page", named(page for page in PAGES if blocks(page, "python")))
def test_the_code_of_a_page_runs(page):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", named(page for page in PAGES if commands(page)))
def test_the_commands_of_a_page_run(page):
    for command in commands(page):
        words = shlex.split(command, comments=True)[1:]
        # Stock TRL can mask by turn only if it ships a marked template for the model.
        unmasked = words[0] == "compare" and "smollm2_training" not in SHIPPED
        main(words + ["--assistant_only_loss", "false"] * unmasked)


@pytest.mark.parametrize("script", named(sorted((ROOT / "examples").glob("*.py"))))
def test_an_example_runs(script):
    exec(compile(script.read_bytes(), script.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", named(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
