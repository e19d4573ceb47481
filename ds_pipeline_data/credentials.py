"""Keeping credentials out of stored settings, of checkpoints and of error messages."""

import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "<hidden>"
# How OmegaConf reads the environment. Such a reference names a secret without holding it.
ENVIRONMENT_REFERENCE = "${oc.env:"

_SECRET_WORDS = r"api_?key|secret|password|passwd|passphrase"
_SECRET_VARIABLE = re.compile(rf"((^|_)(key|key_id|token|pass|pwd)|{_SECRET_WORDS})$", re.IGNORECASE)
_SECRET_KEY = re.compile(
    rf".*({_SECRET_WORDS}|(access|secret|private|account)_?key(_?id)?|credentials?|connection_?string|authorization"
    r"|token)|(.*_)?pwd",
    re.IGNORECASE,
)
# These tokens are a tokenizer's, and no secrets.
_TOKENIZER_KEY = re.compile(
    r"(.*_)?(bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|special|image|video|audio)_token", re.IGNORECASE
)
# A shorter value would be found by chance in other text.
_SHORTEST_SECRET = 8
_NO_REFERENCE = r"(?!\$\{)"
_URL_PASSWORD = re.compile(rf"(://[^\s:/@$]*:){_NO_REFERENCE}\S+@")
# A token in the place of a user's name, as in https://token@host. Other schemes put a container there.
_URL_TOKEN = re.compile(r"(https?://)[^\s:/@]+@")
_URL_QUERY = re.compile(rf"(://[^\s?]+\?)[^\s=]+={_NO_REFERENCE}\S+")


def without_url_credentials(text: str) -> str:
    """Hide the passwords and queries of the URLs in a text."""
    text = _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text)
    text = _URL_TOKEN.sub(rf"\1{HIDDEN}@", text)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", text)


def without_credentials(text: str) -> str:
    """Hide URLs' credentials, and name each secret of the environment in place of its value.

    A value may equal a variable's by chance, so this is only for text that is never read back, such as a message.
    """
    text = without_url_credentials(text)
    variables = {
        value: name
        for name, value in os.environ.items()
        # The shell's PWD is the working directory.
        if _SECRET_VARIABLE.search(name) and name != "PWD" and len(value) >= _SHORTEST_SECRET
    }
    if not variables:
        return text
    # The longest first, since one secret may begin with another.
    any_secret = "|".join(map(re.escape, sorted(variables, key=len, reverse=True)))
    return re.sub(any_secret, lambda found: f"<the value of {variables[found[0]]}>", text)


def settings_without_credentials(
    value: Any, redact: Callable[[str], str] = without_url_credentials, key: object = None
) -> Any:
    """Return a copy of nested settings that is safe to store.

    A key such as `api_key`, in any letter case, loses its text unless that is a reference to the environment. Any other
    text goes through `redact`.
    """
    is_secret = bool(_SECRET_KEY.fullmatch(str(key).replace("-", "_"))) and not _TOKENIZER_KEY.fullmatch(str(key))
    if isinstance(value, dict):
        return {name: settings_without_credentials(child, redact, name) for name, child in value.items()}
    if isinstance(value, list):
        return [settings_without_credentials(child, redact, key) for child in value]
    if not isinstance(value, str):
        return value
    return HIDDEN if is_secret and ENVIRONMENT_REFERENCE not in value else redact(value)
