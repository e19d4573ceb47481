"""Keeping credentials out of stored settings, of checkpoints and of error messages."""

import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "<hidden>"
# How OmegaConf reads the environment. Such a reference names a secret without holding it.
ENVIRONMENT_REFERENCE = "${oc.env:"

_SECRET_WORDS = r"api_?keys?|secrets?|password|passwd|passphrase"
_SECRET_VARIABLE = re.compile(rf"((^|_)(key|key_id|token|pass|pwd)|{_SECRET_WORDS})$", re.IGNORECASE)
# All text and numbers under such a key are secret, at any depth.
_SECRET_KEY = re.compile(
    rf".*({_SECRET_WORDS}|(access|secret|private|account)_?key(_?id)?|credentials?|connection_?string|authorization)"
    r"|(.*_)?(pwd|pass|auth|cookies?)",
    re.IGNORECASE,
)
# Text under these keys may also be a tokenizer's token or a column's name, which `show` needs.
_TOKEN_KEY = re.compile(r".*token", re.IGNORECASE)
_TOKENIZER_KEY = re.compile(
    r"(.*_)?(bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|special|image|video|audio)_token", re.IGNORECASE
)
_TOKENIZER_TOKEN = re.compile(r"(?s)<.*>|\[.*\]|\W*")
_KEY_KEY = re.compile(r"(.*_)?key", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[a-z_.]{1,24}[0-9]?")
# A shorter value would be found by chance in other text.
_SHORTEST_SECRET = 8

_NO_REFERENCE = r"(?!\$\{)"
_URL_PASSWORD = re.compile(rf"(://[^\s:/@$]*:){_NO_REFERENCE}\S+@")
# A token in the place of a user's name, as in https://token@host. Other schemes put a container there.
_URL_TOKEN = re.compile(r"(https?://)[^\s:/@]+@")
_URL_QUERY = re.compile(rf"(://[^\s?]+\?)[^\s=]+={_NO_REFERENCE}\S+")
# As in the connection strings of databases and of Azure.
_ASSIGNED_PASSWORD = re.compile(rf"\b((?:password|pwd|accountkey)=){_NO_REFERENCE}[^\s;]+", re.IGNORECASE)
_REFERENCE_WITH_DEFAULT = re.compile(r"\$\{oc\.env:(\w+),[^{}]*\}")

# The secrets that this process's config has given it, each with what a message shows in its place.
_known_secrets: dict[str, str] = {}


def keep_out_of_messages(secret: str, shown: str) -> None:
    """Have `without_credentials` write `shown` in place of `secret` from now on."""
    if len(secret) >= _SHORTEST_SECRET:
        _known_secrets[secret] = shown


def is_secret_variable(name: str) -> bool:
    """Return True if an environment variable's name says that it holds a credential."""
    # The shell's PWD is the working directory.
    return bool(_SECRET_VARIABLE.search(name)) and name != "PWD"


def is_secret_key(key: object, value: object) -> bool:
    """Return True if a setting's name says that its value is a credential."""
    name = str(key).replace("-", "_")
    if _SECRET_KEY.fullmatch(name):
        return True
    if not isinstance(value, str):
        return False
    if _TOKEN_KEY.fullmatch(name):
        return not _TOKENIZER_KEY.fullmatch(name) and not _TOKENIZER_TOKEN.fullmatch(value)
    return bool(_KEY_KEY.fullmatch(name)) and not _COLUMN_NAME.fullmatch(value)


def without_embedded_credentials(text: str) -> str:
    """Hide the passwords and queries of the URLs in a text, and the passwords of connection strings."""
    text = _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text)
    text = _URL_TOKEN.sub(rf"\1{HIDDEN}@", text)
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", text)
    return _ASSIGNED_PASSWORD.sub(rf"\1{HIDDEN}", text)


def without_credentials(text: str) -> str:
    """Hide embedded credentials, the config's secrets, and the value of any variable with a secret's name.

    A value may equal a secret by chance, so this is only for text that is never read back, such as a message.
    """
    secrets = {
        value: f"<the value of {name}>"
        for name, value in os.environ.items()
        if is_secret_variable(name) and len(value) >= _SHORTEST_SECRET
    } | _known_secrets
    if secrets:
        # The longest first, since one secret may begin with another.
        any_secret = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
        text = re.sub(any_secret, lambda found: secrets[found[0]], text)
    return without_embedded_credentials(text)


def settings_without_credentials(
    value: Any, redact: Callable[[str], str] = without_embedded_credentials, is_secret: bool = False
) -> Any:
    """Return a copy of nested settings that is safe to store.

    What is under a key such as `api_key`, in any letter case, is hidden unless it is a reference to the environment.
    Any other text goes through `redact`. `is_secret` says that `value` itself is under such a key.
    """
    if isinstance(value, dict):
        return {
            name: settings_without_credentials(child, redact, is_secret or is_secret_key(name, child))
            for name, child in value.items()
        }
    if isinstance(value, list):
        return [settings_without_credentials(child, redact, is_secret) for child in value]
    if not isinstance(value, str):
        return HIDDEN if is_secret and type(value) in (int, float) else value
    if is_secret and ENVIRONMENT_REFERENCE not in value:
        return HIDDEN

    def without_secret_default(found: re.Match[str]) -> str:
        return f"{ENVIRONMENT_REFERENCE}{found[1]}}}" if is_secret or is_secret_variable(found[1]) else found[0]

    return redact(_REFERENCE_WITH_DEFAULT.sub(without_secret_default, value))
