"""Parsing a command's arguments, and running it through `hydra.main`, as a job or a sweep."""

import io
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import ClassVar, NoReturn

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import ConfigCompositionException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from halo_rf.cli.diagnostics import USER_ERRORS, capture_warnings, print_error, print_warning
from halo_rf.cli.job import Invocation
from halo_rf.cli.output import parse_directory
from halo_rf.cli.overrides import decode_columns, decode_yaml_columns, quote_override
from halo_rf.cli.signals import exit_immediately, install_sigterm_handler
from halo_rf.config import CONF_DIRECTORY
from halo_rf.errors import InputError
from halo_rf.migrations.configs import build_migration_overrides

_INFO_TOPICS = ("all", "aliases", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def launch_command(command: str, arguments: list[str]) -> int:
    """Run `halo-rf COMMAND ARGUMENTS`, and return the exit status."""
    invocation = Invocation(command)
    os.environ["HALO_RF_LAUNCH"] = invocation.id  # the name of the default output directory
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    install_sigterm_handler()
    try:
        with capture_warnings(print_warning):
            _run_invocation(invocation, _parse_options(command, arguments))
    except KeyboardInterrupt as interrupt:
        exit_immediately(interrupt)
    except USER_ERRORS as error:
        print_error(error)
        return 1
    return 0


class _ArgumentParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"Invalid {message}.")  # such as "argument --cfg: expected one argument"


def _parse_options(command: str, arguments: list[str]) -> Namespace:
    """Parse `arguments`, in which options and overrides may be interleaved.

    The result also has `config_directories`, in search order. Its `overrides` are quoted for Hydra.
    """
    parser = _ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-name", "-cn", default=command)
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS)
    options, unknown_arguments = parser.parse_known_intermixed_args(arguments)
    if unknown_arguments:
        option = unknown_arguments[0].partition("=")[0]
        raise InputError(f"There is no option {option}. Write {option.lstrip('-')}=VALUE.")
    if options.run + options.multirun + bool(options.cfg) + bool(options.info) > 1:
        raise InputError("--run, -m, --cfg and --info are mutually exclusive. Pass only one.")
    if options.resolve and not options.cfg:
        raise InputError("--resolve requires --cfg. Add --cfg job.")

    user_paths = filter(None, [options.config_path, options.config_dir])
    user_directories = [parse_directory(path).absolute() for path in user_paths]
    for directory in user_directories:
        _validate_config_directory(directory)
    options.config_directories = [*user_directories, CONF_DIRECTORY]
    options.overrides = [quote_override(text, options.multirun) for text in options.overrides]
    return options


def _format_inspection_flags(options: Namespace) -> list[str]:
    """Return the flags that make Hydra print its config or state instead of running the job."""
    if options.info:
        return [f"--info={options.info}"]
    if not options.cfg:
        return []
    package_flags = [f"--package={options.package}"] if options.package else []
    return [f"--cfg={options.cfg}", *package_flags, *(["--resolve"] if options.resolve else [])]


def _validate_config_directory(directory: Path) -> None:
    """Reject a file in `directory` that shadows a built-in config which is still required."""
    if not directory.is_dir():
        raise InputError(f"There is no config directory {directory}. Check --config-dir.")
    is_full_copy = all((directory / path.name).exists() for path in CONF_DIRECTORY.glob("*.yaml"))
    for builtin_path in CONF_DIRECTORY.rglob("*.yaml", recurse_symlinks=True):
        user_path = directory / builtin_path.relative_to(CONF_DIRECTORY)
        if not user_path.exists():
            continue
        defaults = OmegaConf.select(OmegaConf.load(user_path), "defaults", default=[])
        is_top_level = builtin_path.parent == CONF_DIRECTORY
        if builtin_path.stem in defaults or (is_top_level and not is_full_copy):
            raise InputError(
                f"{user_path} shadows the built-in {builtin_path.name}, which is required. "
                f"Rename it, as in my_{builtin_path.name}."
            )


def _run_invocation(invocation: Invocation, options: Namespace) -> None:
    # Hydra selects the run mode before it composes the config, so it would ignore `hydra.mode` in
    # a recipe. Composing here also lets a sweep be validated before Hydra writes any file.
    loader = _create_config_loader(options.config_directories)
    config = _compose_config(loader, options)
    options.overrides += build_migration_overrides(config.hydra.callbacks)
    inspection_flags = _format_inspection_flags(options)
    if not inspection_flags and config.get("command") != invocation.command:
        raise InputError(
            f"The config {options.config_name} has command={config.get('command')}, expected "
            f"{invocation.command}. Begin its file with `defaults: [{invocation.command}, _self_]`,"
            " and do not set `command`."
        )
    if inspection_flags or not (options.multirun or config.hydra.mode == RunMode.MULTIRUN):
        _validate_single_values(options.overrides)
        _call_hydra(invocation.run_single_job, options, inspection_flags)
        return

    from halo_rf.cli.sweep import Sweep  # imports pandas

    sweep = Sweep(invocation, config, loader)
    launcher_error = None
    try:
        _call_hydra(sweep.run_job, options, [*sweep.hydra_overrides, "--multirun"])
    except (Exception, KeyboardInterrupt) as error:
        launcher_error = error
    sweep.finalize_jobs(launcher_error)


def _call_hydra(
    task: Callable[[DictConfig], None], options: Namespace, extra_arguments: list[str]
) -> None:
    """Call `task` for each job through `hydra.main`, which reads its arguments from `sys.argv`."""
    # The whitelist is empty, since halo_rf instantiates `model._target_` itself.
    config_path = str(options.config_directories[0])
    main = hydra.main(config_path, options.config_name, execution_whitelist=())(task)
    printed_config, original_argv = io.StringIO(), sys.argv
    sys.argv = [sys.argv[0], *options.overrides, *extra_arguments]
    try:
        with redirect_stdout(printed_config) if options.cfg else nullcontext():
            main()
    finally:
        sys.argv = original_argv
    print(decode_yaml_columns(printed_config.getvalue()), end="")


class _SearchPathPlugin(SearchPathPlugin):
    """Appends the config directories after the primary one, so that `conf/` follows the user's.

    Hydra treats each subdirectory as a config group, so no other directory may be added.
    """

    directories: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for directory in self.directories:
            search_path.append("halo_rf", f"file://{directory}")


def _create_config_loader(config_directories: list[Path]) -> ConfigLoader:
    """Return Hydra's loader, which accepts swept values, unlike `hydra.compose`."""
    _SearchPathPlugin.directories = config_directories[1:]
    Plugins.instance().register(_SearchPathPlugin)
    with hydra.initialize_config_dir(str(config_directories[0])):
        return GlobalHydra.instance().config_loader()


def _compose_config(loader: ConfigLoader, options: Namespace) -> DictConfig:
    """Return the config with its `hydra` node. Swept keys have their default values."""
    try:
        return loader.load_configuration(options.config_name, options.overrides, RunMode.MULTIRUN)
    except (ConfigCompositionException, ValueError) as error:
        _validate_config_groups(loader, options)  # Hydra's error for these has no attributes
        if isinstance(error, USER_ERRORS):
            raise
        raise InputError(f"Invalid override in {' '.join(options.overrides)}: {error}.") from None


def _validate_config_groups(loader: ConfigLoader, options: Namespace) -> None:
    """Reject an override of a config group that is not in the command's defaults list."""
    config = loader.load_configuration(options.config_name, [], RunMode.MULTIRUN)
    unused_groups = set(loader.list_groups("")) - set(config.hydra.runtime.choices)
    for key in (override.partition("=")[0] for override in options.overrides):
        if key not in unused_groups:
            continue
        if loader.get_group_options(key):
            raise InputError(f"This command takes no {key}=NAME. List its settings with --cfg job.")
        raise InputError(
            f"{key} cannot be set, since Hydra treats the subdirectory {key}/ of --config-dir as a "
            "config group. Rename it, or pass a directory that contains only configs."
        )


def _validate_single_values(overrides: list[str]) -> None:
    for override in OverridesParser.create().parse_overrides(overrides):
        if override.is_sweep_override():
            raise InputError(
                f"{decode_columns(override.input_line)} has several values. Add -m to sweep them, "
                "or write a list as [a,b]."
            )
