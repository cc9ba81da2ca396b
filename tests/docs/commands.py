"""The command line as the docs must describe it."""

import typer

from segdepth.cli.app import app

PROGRAM = typer.main.get_command(app)


def every_command(command=PROGRAM, name=""):
    if not hasattr(command, "commands"):
        return {name.strip(): command}
    return {
        key: leaf
        for word, child in command.commands.items()
        for key, leaf in every_command(child, f"{name} {word}").items()
    }


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


def find(words):
    """The command that `segdepth WORDS` runs, and the words that are left for it."""
    command = PROGRAM
    while hasattr(command, "commands") and words and words[0] in command.commands:
        command, words = command.commands[words[0]], words[1:]
    return command, list(words)


def parameters(words):
    """What the command would be called with. It raises where the program would print its usage."""
    command, rest = find(words)
    if hasattr(command, "commands"):
        assert set(rest) <= {*flags(command), "--help"}, f"segdepth has no {' '.join(words)}"
        return {}
    return command.make_context(command.name, rest).params
