"""The commands' names, arguments and help."""

import typer

from oracle.cli.commands import check, faults, gpu, tools, triage

app = typer.Typer(
    help="Does this program compute the right numbers, and if not, where does it go wrong?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for group in (check, triage, tools, faults, gpu):
    for command in group.COMMANDS:
        app.command(context_settings=gpu.SETTINGS.get(command))(command)
