"""A chat template that shows no message stops the start."""

import pytest

from appliance.errors import ConfigError
from tests.front.text.models import sample
from tests.front.text.prompt.samples import load

BLIND = ["", " \n", "404: Not Found", "<!DOCTYPE html><title>Sign in</title>", "{{ bos_token }}"]


@pytest.mark.parametrize("source", BLIND)
def test_a_template_file_that_shows_no_message_is_refused_by_name(tmp_path, source):
    with pytest.raises(ConfigError, match=r"chat_template\.jinja does not show the user's message"):
        load(tmp_path, files={"chat_template.jinja": source})


def test_the_operators_own_template_is_named(tmp_path):
    (own := tmp_path / "own.jinja").write_text("404: Not Found")
    with pytest.raises(ConfigError, match=r"own\.jinja .* begins with '404: Not Found'"):
        load(tmp_path, chat_template=str(own))


def test_a_template_in_the_tokenizers_settings_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"tokenizer_config\.json does not show"):
        load(tmp_path, None, {"tokenizer_config.json": {"chat_template": "chatml"}})


def test_the_template_for_tools_is_checked_too(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    good = (sample().folder / "chat_template.jinja").read_text()
    files = {"chat_template.jinja": good, "additional_chat_templates/tool_use.jinja": ""}
    with pytest.raises(ConfigError, match=r"tool_use\.jinja .* is empty"):
        load(tmp_path, files=files)
