"""Runs a command in this process."""

from click.testing import CliRunner

from tensmith.cli import main


def tensmith_says(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "bug in Tensmith" not in result.output
    return result.stdout if status == 0 else result.output
