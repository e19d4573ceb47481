"""The library's exceptions, and how any exception is formatted for other ranks."""

import enum
import traceback

# How many of an interrupted read's last frames to show: where it was stuck, and then the signal handler's frames.
_FRAMES_SHOWN = 8


class DataError(ValueError):
    """The data can't be given to the engine as it is. The message says why, and what to do.

    Attributes:
        summary: The message without the traceback that it contains, for ranks that needn't print that; or None.
    """

    summary: str | None = None


class Conflict(enum.Enum):
    """The part of a run that doesn't fit its checkpoint."""

    # `on_mismatch` overrides this conflict.
    DATA = enum.auto()
    # `load_module_strict=False` overrides this conflict.
    MODEL = enum.auto()
    # `load_optimizer_states=False` overrides this conflict.
    OPTIMIZER = enum.auto()


class ResumeError(DataError):
    """A saved state or checkpoint can't be continued exactly.

    Attributes:
        conflict: What doesn't fit, if an argument of the load can override it.
    """

    conflict: Conflict | None = None

    def __init__(self, message: str, conflict: Conflict | None = None) -> None:
        super().__init__(message)
        self.conflict = conflict or self.conflict


class MismatchError(ResumeError):
    """The source isn't the one that the state was saved from; `on_mismatch` decides what follows."""

    conflict = Conflict.DATA


class SaveError(DataError):
    """A checkpoint could not be saved. The earlier ones are unharmed, and training can go on."""


class NoLossTermsError(DataError):
    """The rows of an evaluation have no loss terms, so they have no mean loss."""


class CacheDamageError(DataError):
    """A file of the token cache doesn't hold what was written to it. No sample is at fault, so none should be skipped.

    Attributes:
        finding: The file and what is wrong with it, without a remedy.
    """

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"the cache is damaged: {finding}. {remedy}".rstrip())
        self.finding = finding


class Interrupted(BaseException):
    """Raised to break a read that can't finish. It isn't an `Exception`, so a dataset's retry loop can't swallow it."""


def as_resume_error(error: DataError) -> ResumeError:
    """Return the error that a refused load raises, whichever error caused the refusal."""
    return ResumeError(str(error), error.conflict if isinstance(error, ResumeError) else None)


def explain(error: BaseException) -> str:
    """Return an error as text. The library's errors give only their message; any other comes with its traceback."""
    if isinstance(error, DataError):
        return str(error)
    if isinstance(error, Interrupted):
        frames = traceback.format_tb(error.__traceback__)
        return f"{error}\nThe reader was at:\n{''.join(frames[-_FRAMES_SHOWN:])}".rstrip()
    headline = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{headline}\n{''.join(traceback.format_exception(error))}".rstrip()


def in_one_line(error: BaseException) -> str:
    """Return an exception's class and the beginning of its message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
