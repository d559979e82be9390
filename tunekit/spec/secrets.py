"""Keep passwords and tokens out of everything that is shown or shared. Trials and resumes still get them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

MASK = "***"
_SHORTEST_SECRET_IN_TEXT = 6  # A shorter one would match ordinary words and numbers.
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passw(or)?d|passphrase|pwd|credentials?|authorization|token"
    r"|(api|access|secret|private|account|license|auth|wandb)_?key(_id)?)$"
)
_VOCABULARY = re.compile(r"(^|_)(pad|[bes]os|eot|unk|cls|sep|mask|start|end|stop|special|image|per)_token$")
# A long user name is a token, except in Azure's URIs, where it is the container.
_USER_INFO = re.compile(r"(://[^:/@\s]*:)[^\s/]*@|(?<!abfs)(?<!abfss)(://)[^:/@\s]{20,}@")
_IN_A_QUERY = re.compile(r"([?&;][\w-]*(?:token|password|pwd|secret|signature|sig|key)=)[^&;\s'\"]+", re.IGNORECASE)


def masked_uri(text: str) -> str:
    """The text, without the credentials of any URI in it."""
    if "://" not in text:
        return text
    return _IN_A_QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(rf"\1\2{MASK}@", text))


def masked(value: Any, name: str = "") -> Any:
    """A plain config, or one value of it under its name."""
    if isinstance(value, Mapping):
        return {key: masked(item, name if _is_secret(name) else key) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name) for item in value]
    if _is_secret(name) and (isinstance(value, str) or ("pass" in name.lower() and type(value) is int)):
        return MASK
    return masked_uri(value) if isinstance(value, str) else value


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, name if _is_secret(name) else key)
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, name)
    elif masked(value, name) == MASK and len(str(value)) >= _SHORTEST_SECRET_IN_TEXT:
        yield str(value)


def masked_text(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return masked_uri(text)


def masked_source(text: str, secrets: Iterable[str]) -> str:
    """An experiment file, where even a short secret is known by its key or flag."""

    def mask(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}{MASK}" if _is_secret(match[1]) else match[0]

    pair = r"""([\w-]+)(["']?(?::[ \t]+|=))("[^"\n]*"|'[^'\n]*'|[^\s,{}\[\]]+)"""
    return re.sub(pair, mask, masked_text(text, secrets))


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)
