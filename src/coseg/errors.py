"""The errors that users see."""

from os import PathLike


class CosegError(Exception):
    """A problem that the user can fix. Its message is one line, shown without a traceback."""


class DamagedFileError(CosegError):
    """A file that coseg wrote is missing, truncated or corrupt."""

    def __init__(self, path: PathLike[str] | str) -> None:
        super().__init__(f"{path} is missing or damaged; run coseg again to rebuild it")
