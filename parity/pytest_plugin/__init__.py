"""The pytest plug-in. Every pytest run loads it, so it imports nothing heavy until configured."""

from __future__ import annotations

import importlib
from pathlib import Path

import pytest

from parity.errors import UsageError
from parity.io.project import Project, find_project

PROJECT = pytest.StashKey[Project | None]()
_TOLERANCES = "--parity-tolerances"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "activation-parity")
    for name, meaning in (
        ("backend", "run this backend in place of the table's (repeatable)"),
        ("require", "fail, and do not skip, if this backend is absent (repeatable)"),
    ):
        group.addoption(f"--parity-{name}", action="append", metavar="BACKEND", help=meaning)
    group.addoption("--parity-jobs", type=int, metavar="N", help="use N cores (default: all)")
    group.addoption(
        _TOLERANCES,
        nargs="?",
        const="",
        metavar="=FILE",
        help="show which comparisons would pass a wrong kernel; =FILE also writes JSON",
    )
    group.addoption(
        "--parity-comparison",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help=f"with {_TOLERANCES}, also watch this helper (repeatable)",
    )


@pytest.hookimpl(tryfirst=True)  # before a conftest.py imports a comparison
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    """Starts to watch the comparisons, if that was asked for."""
    options = early_config.known_args_namespace
    if options.parity_tolerances is None:
        if options.parity_comparison:
            raise pytest.UsageError(f"--parity-comparison goes with {_TOLERANCES}")
        return
    from .tolerances.plugin import ToleranceAudit

    # A word after the bare option is a test's path, which must never be taken for the JSON's.
    args[:] = [f"{word}=" if word == _TOLERANCES else word for word in args]
    again = parser.parse_known_args(args)
    options.file_or_dir, file = again.file_or_dir, again.parity_tolerances
    try:
        audit = ToleranceAudit(again.parity_comparison, Path(file).absolute() if file else None)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    early_config.pluginmanager.register(audit)
    audit.watcher.start()
    early_config.add_cleanup(audit.watcher.stop)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "parity: grades one cell, or one fused kernel, of [tool.parity]"
    )
    config.addinivalue_line("markers", "parity_speed: times one kernel with pytest-benchmark")
    try:
        config.stash[PROJECT] = find_project(config.rootpath)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if config.stash[PROJECT] is not None:
        config.pluginmanager.register(_NothingGraded())
    elif _names_backends(config):
        raise pytest.UsageError("the --parity options need a [tool.parity] table in pyproject.toml")


def _names_backends(config: pytest.Config) -> bool:
    return bool(config.option.parity_backend or config.option.parity_require)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    """Collects the tests of `matrix` under the pyproject.toml that asks for them."""
    project = parent.config.stash[PROJECT]
    if project is None or file_path != project.file:
        return None
    module = _Matrix.from_parent(parent, path=file_path)
    module.obj = importlib.import_module(f"{__name__}.matrix")
    return module


@pytest.hookimpl(tryfirst=True)  # before -m and -k deselect
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    """Add the matrix where pytest did not come by pyproject.toml, as with `testpaths`."""
    config, project = session.config, session.config.stash[PROJECT]
    paths_given = config.args_source == pytest.Config.ArgsSource.ARGS
    asked_for = "parity" in config.option.markexpr or _names_backends(config)
    if project is None or (paths_given and not asked_for):
        return
    if not any(item.getparent(_Matrix) for item in items):
        module = pytest_collect_file(project.file, session)
        assert module is not None
        items.extend(session.genitems(module))


class _NothingGraded:
    """Fails a run of cells, and of nothing else, in which every one was skipped."""

    def __init__(self) -> None:
        self._only_skips: bool | None = None  # None until a test has run

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            skipped = report.skipped and not hasattr(report, "wasxfail")
            is_cell = "pyproject.toml::test_cell[" in report.nodeid
            self._only_skips = skipped and is_cell and self._only_skips is not False

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        if self._only_skips and not hasattr(config, "workerinput"):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            if terminal := config.pluginmanager.get_plugin("terminalreporter"):
                terminal.write_line("\nparity: nothing was graded, which is no pass", red=True)


class _Matrix(pytest.Module):
    """The module `matrix`, under another path."""

    def funcnamefilter(self, name: str) -> bool:
        """Collects the tests that the table has cases for, whatever the project calls its own."""
        return name.startswith("test_") and name in self.obj.names_of_tests(self.config)
