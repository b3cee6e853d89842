from tests.engine.conftest import shop  # noqa: F401 - a fixture
