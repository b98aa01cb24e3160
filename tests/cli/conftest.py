import json

import pytest

from arrowfeed.cli.main import main


@pytest.fixture(autouse=True)
def _always(in_a_checkout):
    pass


@pytest.fixture
def run(capsys, model_folder):
    """Run a command on the tiny model, and return what it printed."""

    def run(*argv):
        capsys.readouterr()
        main([*map(str, argv), "--model_name_or_path", model_folder])
        return capsys.readouterr().out

    return run


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="data.jsonl"):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file

    return write
