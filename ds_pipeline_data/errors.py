"""What the library raises."""


class DataError(ValueError):
    """The data can't be given to the engine as it is. The message says why, and what to do."""


class ResumeError(DataError):
    """A saved state or checkpoint can't be continued exactly."""


class MismatchError(ResumeError):
    """The source isn't the one that the state was saved from; `on_mismatch` decides what follows."""


class Interrupted(BaseException):
    """Breaks a read that can't finish. Not an `Exception`, so a dataset's retry loop can't swallow it."""
