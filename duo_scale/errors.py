"""Failures that their message explains in full, so the command line prints them without a traceback."""


class DuoScaleError(Exception):
    """Something went wrong that duo-scale can explain."""

    exit_code = 1


class UserError(DuoScaleError):
    """A mistake in what was asked for. The message names the cause and the fix."""

    exit_code = 2


class SourceMissingError(UserError):
    """A source of text does not exist."""


class DownloadError(UserError):
    """A server stayed away, or the disk is too small. What was asked for may well be right."""


class UnknownFormatError(UserError):
    """A record is of a kind or a version that this release does not read."""


class NoGpuError(UserError):
    """The work needs a GPU, and this machine has none."""


class WorkerLostError(DuoScaleError):
    """A worker, its node or the link to it failed. Starting again may well succeed."""


class RayUnavailableError(DuoScaleError):
    """Ray cannot be reached, has no room, or keeps losing workers. Another backend may do better."""


class RayRefusedError(RayUnavailableError, UserError):
    """Ray cannot be used as asked: the address, the token or a version is wrong, or it is too small."""


class StoreError(DuoScaleError):
    """The store could not be read or written."""


class StoreOutageError(StoreError):
    """The store stayed away for longer than a request may wait. It may yet come back."""


class StoreRefusedError(StoreError):
    """The store's server cannot be trusted, or has turned a request down for good."""


class CredentialsError(UserError):
    """The store's credentials are missing, wrong or expired."""


class DamagedError(DuoScaleError):
    """A stored object is missing or does not match its checksum."""


class DivergedError(DuoScaleError):
    """Training has blown up. Running it again would only repeat that."""


class NonFiniteError(DivergedError):
    """The loss or its gradient is NaN or infinite."""


class SupersededError(DuoScaleError):
    """A newer launch has taken the run over."""


class StoppedError(DuoScaleError):
    """The work was asked to stop, and saved what it had."""

    exit_code = 130


class CapReachedError(DuoScaleError):
    """The work has used its GPU hours, and saved what it had.

    It is no StoppedError, as a backend may answer one of those by starting the workers again.
    """

    exit_code = 3


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, to quote in ours, or its type if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
