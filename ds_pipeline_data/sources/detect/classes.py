"""Recognising another library's objects without importing it."""


def derives_from(value: object, package: str, *names: str) -> bool:
    """Whether an object is an instance of one of these classes of a package, in whichever module they are defined."""
    return any(kind.__name__ in names and kind.__module__.startswith(f"{package}.") for kind in type(value).__mro__)
