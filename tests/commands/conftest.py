import pytest

from minillm.commands import main


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        assert end.value.code == status
        return capsys.readouterr()

    return run
