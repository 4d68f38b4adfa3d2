from mae.config.reference import settings_page
from tests.support import ROOT


def test_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), "run `make docs`"
