"""Options and settings from a TOML file. The command line overrides it."""

import argparse
import sys
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bitloc.errors import BitlocError
from bitloc.io.tables import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PATHS = ("FILE", "DIR", "SITE", "RUN", "CLOUD")
_PERHAPS_PATHS = ("FILE_OR_TOPIC", "NAME_OR_SCAN", "REFERENCE")


def apply_config(path: Path, commands: dict[str, argparse.ArgumentParser], name: str) -> None:
    """Make the file's values the defaults of one command. Top-level keys serve every command that has that option,
    a table that is named after a command serves that one, and `[settings]` holds the fields of `Settings`."""
    text = read_text(path)
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BitlocError(f"{path} is not valid TOML: {error}. Mend that line; text needs quotes.") from error
    options = {command: _options(parser) for command, parser in commands.items()}
    tables = {key: value for key, value in content.items() if isinstance(value, dict)}
    _check_names(path, "table", tables, [*commands, "settings"])
    general = _keyed({key: value for key, value in content.items() if key not in tables})
    _check_names(
        path, "option", general, [key for each in options.values() for key in each], "; settings go under [settings]"
    )
    own, parser = _keyed(tables.get(name, {})), commands[name]
    if name == "ros":
        from bitloc.ros.parameters import Parameters

        parameters = {entry.name for entry in fields(Parameters)} - set(options[name])
        parser.set_defaults(parameters={key: own.pop(key) for key in parameters & set(own)})
        _check_names(path, "option of [ros]", own, [*options[name], *parameters])
    _check_names(path, f"option of [{name}]", own, list(options[name]))
    for key, value in (general | own).items():
        if action := options[name].get(key):
            action.required, action.default = False, _converted(path, key, value, action)
    if settings := _keyed(tables.get("settings", {})):
        parser.set_defaults(settings=settings)


def settings_from(args: argparse.Namespace) -> Any:
    from bitloc.tracking.settings import Settings

    _check_names(args.config, "setting", args.settings, [entry.name for entry in fields(Settings)])
    settings = Settings()
    for key, value in args.settings.items():
        change: dict[str, Any] = {key: str(value) if isinstance(value, bool) else value}  # true is no number
        try:
            settings = replace(settings, **change)
        except (ValueError, TypeError, OverflowError) as error:
            raise BitlocError(f"{args.config}, {key} under [settings]: {error}") from error
    return settings


def _options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {each.dest: each for each in parser._actions if each.option_strings and each.dest not in ("help", "config")}


def _keyed(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _check_names(path: Path, kind: str, given: dict[str, Any], known: list[str], hint: str = "") -> None:
    for key in given:
        if key not in known:
            close = get_close_matches(key, known, 1, 0.75)
            remedy = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(set(known)))}{hint}."
            raise BitlocError(f"{path}: there is no {kind} named {key}. {remedy}")


def _converted(path: Path, key: str, value: Any, action: argparse.Action) -> Any:
    """Checked as the command line would check it. A relative path counts from the file's folder."""
    kind = bool if action.nargs == 0 else action.type or str
    wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "text in quotes")  # type: ignore[arg-type]
    many = action.nargs not in (None, 0, "?")
    values = value if many and isinstance(value, list) else [value]
    fitting = all(type(each) is kind or (kind is float and type(each) is int) for each in values)
    if not (values and fitting) or (many and isinstance(action.nargs, int) and len(values) != action.nargs):
        count = f"a list of {action.nargs}, each " if many and isinstance(action.nargs, int) else ""
        raise BitlocError(f"{path}: {key} must be {count}{wanted}, not {value!r}.")
    if action.choices and not set(values) <= set(action.choices):
        raise BitlocError(f"{path}: {key} must be one of {', '.join(map(str, action.choices))}, not {value!r}.")
    if action.metavar in _PATHS + _PERHAPS_PATHS:
        beside = [path.parent / Path(each).expanduser() for each in values]
        values = [
            str(file) if each and (action.metavar in _PATHS or file.is_file() or file.suffix) else each
            for each, file in zip(values, beside, strict=True)
        ]
    return values if many else values[0]
