import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def numpy_only(tmp_path_factory):
    """An interpreter that has numpy and no framework."""
    home = tmp_path_factory.mktemp("numpy-only")
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (site / path.name).symlink_to(path)
    return home / "bin" / "python"
