import pytest

pytest.register_assert_rewrite("tests.matrix.checks")


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    from tests.matrix.routes import Workspace

    return Workspace(tmp_path_factory.mktemp("matrix")).write()
