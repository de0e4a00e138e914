import pytest

from avdialog.cli.main import COMMANDS, run


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_the_help_lists_each_command_once_and_the_main_ones_first(arguments, capsys):
    with pytest.raises(SystemExit):
        run(arguments)
    lines = capsys.readouterr().out.partition("\noptions:")[0].splitlines()
    assert [line.split()[0] for line in lines if line.startswith("  ")] == list(COMMANDS)
    assert next(line for line in lines if line.endswith(":")) == "main commands:"
