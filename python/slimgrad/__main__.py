"""The command `slimgrad`: a budget or a profile for a script that stays as it is, and a check of the installation."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from ._command.children import passed_to_children
from ._command.doctor import examine
from ._command.forwards import around_forwards
from ._command.script import run_script
from ._command.script_profile import ScriptProfile
from ._native import _C
from ._scope import Scope

_NO_OPTIONS = None, None, None, False, "raise", True


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _say_what_was_saved(scope: Scope) -> None:
    stats = scope.stats(worst=True)
    if stats.plain_saved_bytes > 0:
        print(f"slimgrad: the largest step {_C.profile.summarize(stats)}.", file=sys.stderr)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slimgrad", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in ("run", "run a script within a budget"), ("profile", "run a script and profile its steps"):
        usage = "%(prog)s [options] SCRIPT [ARGS...]"
        command = commands.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)
        sizes = command.add_mutually_exclusive_group()
        sizes.add_argument("--budget", metavar="SIZE", help="the most that a step may hold, such as 2GiB, or min")
        sizes.add_argument("--limit", metavar="SIZE", help="the most that the process may hold in all, or auto")
        command.add_argument("--offload", metavar="PLACE", help="cpu or a folder, where tensors may wait")
        command.add_argument("--verify", action="store_true", help="check each recomputed value against a checksum")
        command.add_argument(
            "--on-overflow", choices=("raise", "warn"), default="raise", help="for a step that can't fit"
        )
        command.add_argument("--inexact", action="store_true", help="allow tiles, which change the rounding")
        command.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="then the script's arguments")
        if name == "profile":
            command.add_argument("--html", type=Path, metavar="FILE", help="also write the profile as a page")
            command.add_argument("--steps", type=_count, metavar="N", help="stop the script after N steps, and report")
    commands.add_parser("doctor", help="show the versions and the devices, and check exactness")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status, unless the script raises or exits."""
    parser = _make_parser()
    args = parser.parse_args(arguments)
    if args.command == "doctor":
        return 0 if examine() else 1

    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script or not Path(script[0]).is_file():
        parser.error(f"there is no script {script[0]}" if script else f"{args.command} needs a script")
    # The script may change folder.
    page = args.html.absolute() if args.command == "profile" and args.html else None
    if page and (page.is_dir() or not page.parent.is_dir()):
        parser.error(f"--html {args.html} is not a file in a folder that exists")
    options = args.budget, args.limit, args.offload, args.verify, args.on_overflow, not args.inexact
    try:
        scope = Scope(*options) if args.command == "run" or options != _NO_OPTIONS else None
    except (ValueError, OSError, RuntimeError) as error:
        parser.error(str(error).removeprefix("slimgrad: "))

    with contextlib.ExitStack() as stack:
        profile = stack.enter_context(ScriptProfile(script, page, args.steps)) if args.command == "profile" else None
        if scope is not None:
            if profile is None:
                stack.callback(_say_what_was_saved, scope)
            stack.enter_context(passed_to_children(options))
        stack.enter_context(around_forwards(scope, profile))
        run_script(script)
    return 0


if __name__ == "__main__":
    sys.exit(main())
