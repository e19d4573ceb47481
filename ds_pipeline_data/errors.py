"""What the library raises, and how an error is put into words for other ranks."""

import traceback

# Of an interrupted read's stack, the last frames: where it was stuck, and then those of our signal handler.
_FRAMES_SHOWN = 8


class DataError(ValueError):
    """The data can't be given to the engine as it is. The message says why, and what to do."""


class ResumeError(DataError):
    """A saved state or checkpoint can't be continued exactly."""


class MismatchError(ResumeError):
    """The source isn't the one that the state was saved from; `on_mismatch` decides what follows."""


class SaveError(DataError):
    """A checkpoint could not be saved. The earlier ones are unharmed, and training can go on."""


class CacheDamageError(DataError):
    """A file of the token cache doesn't hold what was written to it. No sample is at fault, so none should be skipped.

    Attributes:
        finding: The file and what is wrong with it, without a remedy.
    """

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"the cache is damaged: {finding}. {remedy}".rstrip())
        self.finding = finding


class Interrupted(BaseException):
    """Breaks a read that can't finish. Not an `Exception`, so a dataset's retry loop can't swallow it."""


def explain(error: BaseException) -> str:
    """An error as text. Our own errors speak for themselves; anything else comes with its traceback."""
    if isinstance(error, DataError):
        return str(error)
    if isinstance(error, Interrupted):
        frames = traceback.format_tb(error.__traceback__)
        return f"{error}\nThe reader was at:\n{''.join(frames[-_FRAMES_SHOWN:])}".rstrip()
    headline = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{headline}\n{''.join(traceback.format_exception(error))}".rstrip()
