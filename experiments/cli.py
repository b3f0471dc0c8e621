"""Parses flags into a validated config, runs the job, and reports errors without a traceback."""

import argparse
import dataclasses
import difflib
import importlib
import io
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ml_collections import ConfigDict

from experiments.configs.fields import add_agent_field, flatten_config, set_field
from offline_agents import InputError

FAILED_CHECK_EXIT_CODE = 3  # the run finished, but its result has a failure; invalid input gives 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See --help.")


@dataclasses.dataclass(frozen=True)
class Command:
    """Connects the config module `experiments.configs.NAME` to `experiments.jobs.NAME`."""

    name: str
    description: str
    uses_compilation_cache: bool = True

    @property
    def config_module(self) -> ModuleType:
        return importlib.import_module(f"experiments.configs.{self.name}")

    def run(self, config: ConfigDict, use_compilation_cache: bool = False) -> Any:
        """Validates `config` and runs the job.

        Args:
            config: A config from `experiments.configs.NAME.get_config`.
            use_compilation_cache: Whether to enable JAX's persistent compilation cache.

        Returns:
            The job's result: the contents of result.json, for the commands that write one.

        Raises:
            InputError: If a field of `config`, or a file that it names, is invalid.
        """
        self.config_module.check_config(config)
        if use_compilation_cache:
            importlib.import_module("experiments.runtime.compilation_cache").enable_cache()
        return importlib.import_module(f"experiments.jobs.{self.name}").run(config)

    def main(self, arguments: Sequence[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a path must not crash an ASCII terminal
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            result = self.run(self.parse_arguments(arguments), self.uses_compilation_cache)
        except KeyboardInterrupt:
            sys.exit(130)
        except InputError as error:
            sys.exit(f"Error: {error}")
        except OSError as error:
            sys.exit(f"Error: {error}. Check that the path is correct and writable.")
        if isinstance(result, dict) and result.get("failure"):
            print(f"Failed: {result['failure']}", file=sys.stderr)
            sys.exit(FAILED_CHECK_EXIT_CODE)

    def _set_field(self, config: ConfigDict, field: str, value: Any) -> None:
        """A field may be set to None if it is None now, or in the first preset."""
        defaults = self.config_module.get_config(self.config_module.PRESETS[0])
        is_optional = any(flatten_config(x).get(field, 0) is None for x in (config, defaults))
        set_field(config, field, value, is_optional)

    def parse_arguments(self, arguments: Sequence[str] | None = None) -> ConfigDict:
        presets = ", ".join(self.config_module.PRESETS)
        parser = _Parser(
            prog=f"python -m experiments.{self.name}",
            usage="%(prog)s --config=NAME [--config.FIELD=VALUE ...]",
            description=self.description,
            epilog="docs/commands.md describes the fields.",
            allow_abbrev=False,
            add_help=False,
        )
        parser.add_argument("--config", metavar="NAME", help=f"{presets}, or a config file")
        parser.add_argument("-h", "--help", action="store_true", help="show the preset's fields")
        options, flags = parser.parse_known_args(arguments)
        if options.config is None and not options.help and len(self.config_module.PRESETS) > 1:
            raise InputError(f"--config is required: one of {presets}, or a config file.")
        config = self._load_config(options.config or self.config_module.PRESETS[0])

        for flag in flags:
            add_agent_field(config, flag.partition("=")[0].removeprefix("--config."))
        fields = flatten_config(config)
        for field, value in fields.items():
            parser.add_argument(
                f"--config.{field}",
                metavar="VALUE",
                default=argparse.SUPPRESS,
                help="unset" if value is None else repr(value).replace("%", "%%"),
                **{"nargs": "?", "const": True} if isinstance(value, bool) else {},  # type: ignore
            )
        if options.help:
            parser.print_help()
            parser.exit()
        overrides, unknown_flags = parser.parse_known_args(arguments)
        if unknown_flags:
            raise _make_unknown_field_error(unknown_flags[0].partition("=")[0], fields)
        for flag, value in vars(overrides).items():
            if flag.startswith("config."):
                self._set_field(config, flag.removeprefix("config."), value)
        return config

    def _load_config(self, source: str) -> ConfigDict:
        if source in self.config_module.PRESETS:
            return self.config_module.get_config(source)
        stem, colon, argument = source.rpartition(".py:")
        path = Path(f"{stem}.py" if colon else source).expanduser()
        if not path.is_file():
            raise InputError(
                f"--config={source} is neither a file nor a preset. "
                f"The presets are {', '.join(self.config_module.PRESETS)}."
            )
        try:
            get_config = runpy.run_path(str(path))["get_config"]
            overrides = flatten_config(get_config(argument) if colon else get_config())
        except Exception as error:  # the file is user code, which may raise anything
            raise InputError(
                f"{path} must define a get_config() that returns a ConfigDict, but raised "
                f"{type(error).__name__}: {error}"
            ) from None
        config = self.config_module.get_config(self.config_module.PRESETS[0])
        for field, value in overrides.items():
            add_agent_field(config, field)
            if field not in (fields := flatten_config(config)):
                raise _make_unknown_field_error(field, fields)
            self._set_field(config, field, value)
        return config


def _make_unknown_field_error(name: str, fields: Mapping[str, Any]) -> InputError:
    matches = difflib.get_close_matches(name.lstrip("-").removeprefix("config."), fields, n=1)
    remedy = f"Did you mean --config.{matches[0]}?" if matches else "See --help for the fields."
    return InputError(f"{name} is not a field of this command. {remedy}")
