"""The manual's examples run, and it names everything that a user can meet."""

import inspect
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import recipes
from click.testing import CliRunner
from support import codes, decision, row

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


RECIPE_PAGES = [ROOT / "docs" / "recipes.md", ROOT / "docs" / "growthbook.md"]
RECIPES = {
    (spec := tomllib.loads(code))["name"]: spec
    for language, code in BLOCK.findall(read(*RECIPE_PAGES))
    if language == "toml"
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return demo.write(tmp_path_factory.mktemp("docs"))[0].parent


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    recipes.write(folder := tmp_path_factory.mktemp("recipes"))
    return folder


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_finds_the_truth(name, shop, monkeypatch):
    monkeypatch.chdir(shop)
    result = undilute.analyze(RECIPES[name])
    assert sum(result.units.values()) == recipes.USERS or name == "Retention"
    assert not codes(result, "invalid")
    for effect in (one for one in result.effects if one.headline):
        low, high = effect.lift_ci
        assert (
            abs(effect.lift - (recipes.LIFT if effect.metric == "revenue" else 0)) < 0.75 * (high - low) < 0.3
        )
    assert decision(result) == ("ship" if "revenue" in RECIPES[name]["metrics"] else "inconclusive")


def test_exports_give_what_their_plain_tables_do(shop, monkeypatch):
    monkeypatch.chdir(shop)
    names = "GA4", "Segment", "From GrowthBook"
    found = [row(undilute.analyze(RECIPES[name]), "raw", "revenue").effect for name in names]
    assert found == pytest.approx([found[0]] * 3)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(sh|python|toml)", read(page)) and page not in RECIPE_PAGES],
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
        models.LiftPrior,
    )
    assert [
        key
        for model in sections
        for key in model.model_fields
        if not re.search(rf"`{key}\b", read(ROOT / "docs" / "spec.md"))
    ] == []
    source = read(*Path(undilute.__file__).parent.rglob("*.py"))
    codes = set(re.findall(r'(?:Finding|Question)\(\s*"(\w+)"', source))
    assert (
        len(codes) > 20
        and [code for code in codes if f"`{code}`" not in read(ROOT / "docs" / "findings.md")] == []
    )


def test_the_python_reference_has_each_function_as_it_is():
    page = read(ROOT / "docs" / "python.md")
    for name in undilute.__all__:
        assert name in page
        if inspect.isfunction(function := getattr(undilute, name)):
            parameters = inspect.signature(function).parameters.values()
            named = [one.name for one in parameters if one.kind is not one.VAR_KEYWORD]
            assert re.findall(r"\w+", re.search(rf"\| `{name}\((.*?)\)", page)[1]) == named


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
