"""For the tests whose expectation depends on a release of SQLAlchemy or of a driver."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version


def is_older(distribution, release):
    try:
        return Version(version(distribution)) < Version(release)
    except PackageNotFoundError:
        return False
