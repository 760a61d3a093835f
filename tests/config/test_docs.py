"""The manual's configurations load, and its links lead somewhere."""

import re
from textwrap import dedent

import pytest

from sidecar.config.consistency import points_at_itself
from sidecar.config.load import ConfigError, all_settings, parse
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SECTIONS = {setting.partition(".")[0] for setting in all_settings()}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def configurations(text):
    """Blocks marked `yaml`, and any other that has one of our sections. Other programs' files are marked `yml`."""
    blocks = [(language, dedent(block)) for language, block in BLOCK.findall(text)]
    return [
        block
        for language, block in blocks
        if language == "yaml" or SECTIONS & set(re.findall(r"^(\w+):(?: *$| [\[{])", block, re.MULTILINE))
    ]


def check(configuration):
    """As `serve` and `check` do. Parsing alone lets through a sidecar that would call itself."""
    if points_at_itself(parse(configuration.encode())):
        raise ConfigError("the sidecar is pointed at itself")


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@each_page
def test_every_configuration_loads(page):
    for configuration in configurations(page.read_text()):
        check(configuration)


@each_page
def test_no_block_is_overlooked(page):
    assert "```" not in BLOCK.sub("", page.read_text())


@pytest.mark.parametrize(
    "block",
    [
        "```yaml\nqueue: {slot: 1}\n```",
        "```yaml\nqeueu: {slots: 1}\n```",
        "```yaml\nserver: {listen: 0.0.0.0:11434}\n```",
        "```yml\nqueue:\n  slot: 1\n```",
        "1. In a list:\n\n   ```\n   queue:\n     slot: 1\n   ```",
    ],
)
def test_a_wrong_configuration_is_noticed(block):
    (configuration,) = configurations(block)
    with pytest.raises(ConfigError, match=r"unknown|itself"):
        check(configuration)


@each_page
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A model's `tag`\n[1](#a-models-tag) [2](a.md#gone) [3](b.md) [4](https://example.com)\n")
    assert broken_links(page) == ["a.md#gone", "b.md"]
