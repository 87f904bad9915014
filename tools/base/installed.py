"""The packages of the environment that is being built for."""

import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions


def find_distribution(
    name: str, folders: Iterable[str] | None = None
) -> Distribution | None:
    """A package of `folders`, or else of the environment that is being built for."""
    search = list(_package_folders() if folders is None else folders)
    return next(iter(distributions(name=name, path=search)), None)


def _package_folders() -> list[str]:
    # pip's build isolation takes the environment's packages off sys.path, but the
    # interpreter still knows where they are.
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*sys.path, *user, sysconfig.get_path("platlib"), *site.getsitepackages()]
