import re
import runpy
from pathlib import Path

import pytest
import yaml

import ray_rlhf
from ray_rlhf.config.base import Settings
from ray_rlhf.config.stages import load_stages
from ray_rlhf.sweeps.checks import check_space
from ray_rlhf.sweeps.settings import load_sweep
from tests import kit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGS = [
    pytest.param(text, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("text", CONFIGS)
def test_each_config_loads(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(kit.documented_code("extending"))
    raw = yaml.safe_load(text)
    if "space" in raw:
        sweep = load_sweep(raw)
        assert check_space(sweep.settings.space, sweep.config)
    elif "stages" in raw:
        assert [stage.name for stage in load_stages(raw)] == list(raw["stages"])
    else:  # perhaps only a section
        config = ray_rlhf.load_config(
            {"model": {"name": "a/b"}, "algorithm": {"name": "ppo"}} | raw
        )
        assert config.model_fields_set >= raw.keys()


def test_the_reference_is_what_the_classes_say_and_lacks_no_setting():
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert (ROOT / "docs/settings.md").read_text() == reference["page"](), "run `make docs`"
    for kind in (getattr(ray_rlhf, name) for name in ray_rlhf.__all__):
        if isinstance(kind, type) and issubclass(kind, Settings) and kind is not ray_rlhf.Config:
            assert kind.model_fields.keys() - {"name", "type"} <= reference["meanings"](kind).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w/.-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / name if name else page).read_text()
        heads = [re.sub(r"[^\w -]", "", head) for head in re.findall(r"^#+ (.*)", text, re.M)]
        assert anchor in ["", *(head.lower().replace(" ", "-") for head in heads)], name


def test_the_version_is_the_packages():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    assert kit.command("--version").stdout == f"ray-rlhf {version}\n"
