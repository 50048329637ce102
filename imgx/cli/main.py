"""The `imgx` command. It imports a subcommand only to run it, and turns every stop into a message and a status."""

import signal
from importlib import import_module
from typing import Any

import click

from imgx.cli.streams import say
from imgx.errors import ImgxError

# Each is the attribute `<name>` of the module `imgx.cli.<name>`.
COMMANDS = {
    "expand": "Turn prompts into scenes.",
    "render": "Turn scenes or prompts into an image dataset.",
    "check": "Validate scenes and captions.",
    "status": "Show what is done, pending and failed, and why.",
    "gallery": "Write a page to look through a folder.",
    "export": "Merge folders, or convert them for a trainer.",
    "train": "Fine-tune an expander, or train its drafter.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = getattr(import_module(f"imgx.cli.{cmd_name}"), cmd_name)
        _show_variables(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                signal.signal(number, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            say("Interrupted. Run the same command again to go on.")
            ctx.exit(130)
        except BrokenPipeError:
            raise  # click ends quietly
        except (ImgxError, OSError) as error:
            say(f"Error: {error}")
            ctx.exit(error.status if isinstance(error, ImgxError) else 1)


def _show_variables(command: click.Command) -> None:
    for option in command.params:
        if isinstance(option, click.Option):
            option.show_envvar = True
    for subcommand in getattr(command, "commands", {}).values():
        _show_variables(subcommand)


@click.group(
    "imgx",
    cls=_Commands,
    context_settings={"auto_envvar_prefix": "IMGX", "help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="imgx", allow_from_autoenv=False)
def main() -> None:
    """Turn short prompts into scenes, and scenes into image datasets.

    \b
      imgx expand prompts.txt
      imgx render --gpus 8 --res 3840
    """
