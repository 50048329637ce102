"""The figures in docs/benchmarks.md, on this machine's hardware: `python -m benchmarks [SUITE]...`.

Each suite prints JSON lines, and can be run alone with its own options, as in `python -m benchmarks.render --help`.
`benchmarks.train` stands apart, since it takes two data files and over an hour.
"""

import subprocess
import sys

import click

SUITES = ("render", "sdxl", "fidelity", "expand", "files")


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
def main(suites: tuple[str, ...]) -> None:
    failed = [name for name in suites or SUITES if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]
    if failed:
        raise click.ClickException(f"these suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
