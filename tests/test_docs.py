"""The manual's examples run, and it names everything that a user can meet."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import undilute
from undilute.cli import main
from undilute.lab import demo
from undilute.spec import models

pytestmark = pytest.mark.xdist_group("docs")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read(*paths):
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return demo.write(tmp_path_factory.mktemp("docs"))[0].parent


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(sh|python|toml)", read(page))],
    ids=lambda page: page.name,
)
def test_examples_run(page, logs, tmp_path, monkeypatch):
    """A TOML example's sections take the place of the demo's."""
    shutil.copytree(logs, tmp_path / "undilute-demo")
    names = {}
    for language, code in BLOCK.findall(read(page)):
        monkeypatch.chdir(logs if language == "toml" else tmp_path)
        if language == "python":
            exec(code, names)
        elif language == "toml":
            spec = tomllib.loads(code)
            assert undilute.analyze(
                spec if "name" in spec else tomllib.loads(demo.SPEC) | {"analysis": {}} | spec
            ).effects
        for line in code.splitlines() if language == "sh" else ():
            assert CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False).exit_code == 0, (
                line
            )


def test_the_readme_shows_real_output(logs):
    [shown] = [code for language, code in BLOCK.findall(read(PAGES[0])) if language == "text"]
    assert str(undilute.analyze(logs / "experiment.toml")).startswith(shown.rstrip())


def test_every_command_key_and_finding_is_documented():
    assert all(f"undilute {name}" in read(ROOT / "docs" / "results.md") for name in main.commands)
    sections = (
        models.Assignments,
        models.Window,
        models.Trigger,
        models.Strata,
        models.Metric,
        models.Analysis,
    )
    assert [
        key for model in sections for key in model.model_fields if not re.search(rf"`{key}\b", read(*PAGES))
    ] == []
    source = read(*Path(undilute.__file__).parent.rglob("*.py"))
    codes = set(re.findall(r'(?:Finding|Question)\(\s*"(\w+)"', source))
    assert (
        len(codes) > 20
        and [code for code in codes if f"`{code}`" not in read(ROOT / "docs" / "findings.md")] == []
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
