from tests.families.page import PAGE, page


def test_the_page_of_supported_models_follows_the_table():
    assert PAGE.read_text() == page(), "run: python -m tests.families.page"
