"""The command line's grammar.

It imports neither torch nor Accelerate, so that `--help` and a mistyped flag are answered at once.
"""

import argparse
from collections.abc import Sequence


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"it takes a number of samples, such as 100, not {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("accelerate-dl-patch", description="Exact data loader resume for Accelerate.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about)

    verify = add_command("verify", "check that your DataLoader resumes exactly (exit 0 if so, 1 if not)")
    verify.add_argument("target", metavar="MODULE:FUNCTION", help="takes no argument and returns the DataLoader")
    verify.add_argument("--ranks", type=int, default=1, help="local CPU ranks (default: 1)")
    verify.add_argument("--resume-ranks", type=int, help="resume on this number of ranks (default: the same)")
    verify.add_argument("--steps", type=int, default=48, help="steps to compare (default: 48)")
    verify.add_argument("--stock", action="store_true", help="do the same without the patch")

    about = "check that a whole script resumes on the right batches (exit 0 if so, 1 if not, 2 if it cannot tell)"
    script = add_command("verify-script", about)
    about = "the arguments that make the script resume; {checkpoint} stands for its first checkpoint's folder"
    script.add_argument("--resume-args", required=True, metavar='"ARGS"', help=about)
    script.add_argument("--ranks", type=int, default=1, help="local ranks; several run on the CPU (default: 1)")
    script.add_argument("--steps", type=int, default=20, help="the most steps to compare (default: 20)")

    inspect = add_command("inspect", "show the positions in a checkpoint (exit 0 if its files are whole, 1 if not)")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder from save_state or Trainer")

    run = add_command("run", "run a script, module or command unchanged, with the patch in all its processes")

    for command in (verify, script):
        command.add_argument("--timeout", type=float, default=600, help="seconds for each of two runs (default: 600)")
    for command in (verify, script, inspect):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    for command in (script, run):
        command.add_argument("--stateful", action="store_true", help="as apply(stateful=True)")
        command.add_argument("--trust-checkpoint", action="store_true", help="as apply(trust_checkpoint=True)")
        command.add_argument(
            "--on-mismatch", choices=("raise", "restart", "continue"), help="as apply(on_mismatch=...)"
        )
        command.add_argument("--skip-errors", type=_count, metavar="N", help="as apply(skip_errors=N)")
        command.add_argument("-m", dest="module", action="store_true", help="PROGRAM is a module, as for python -m")
        command.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGS]")
    return parser


def with_resume_args_joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take the value in `--resume-args --resume` for an option, but not in `--resume-args=--resume`."""
    words = list(arguments)
    if words[:1] != ["verify-script"]:
        return words
    for place, word in enumerate(words[:-1]):
        if word.partition("=")[0] == "--resume-args":
            if word == "--resume-args":
                words[place : place + 2] = [f"{word}={words[place + 1]}"]
            break  # A later one belongs to the script.
    return words
