import pytest

from tests.servers import PostgreSQL


@pytest.fixture(scope="session")
def own_postgres():
    """A test may stop it if it starts it again."""
    with PostgreSQL() as server:
        yield server
