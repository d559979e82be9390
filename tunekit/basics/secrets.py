"""Keep passwords and tokens out of everything that is shown or shared. Trials and resumes still get them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from tunekit.basics.errors import refusal

MASK = "***"
_SHORTEST_SECRET_IN_TEXT = 6  # A shorter one would match ordinary words and numbers.
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|pass(w(or)?d|phrase)s?|pwd|credentials?|auth(orization)?|token|cookie|secret_key_base"
    r"|(db|database|user|admin|smtp|mail|redis|proxy)_pass|(api|access|auth|hf)_tokens"
    r"|(api|access|secret|private|account|license|auth|signing|encryption|master|subscription|service|ssh|app"
    r"|wandb|openai|anthropic|gemini|cohere|mistral|groq|comet|neptune|kaggle|hf|aws|azure|gcp)_?keys?(_id)?)$"
)
# Within any text: a connection string's or header's value, and keys that show by their prefix what they are.
_EMBEDDED = re.compile(
    r"(?P<lead>\b(?i:password|passwd|pwd|secret|accountkey|sharedaccesskey|api[_-]?key)=|\bBearer +"
    r"|\b(?i:authorization: *(?:basic|token) +|x-api-key: *))(?P<value>'[^'\n]+'|[^\s;&'\",}]+)"
    r"|\b(?P<key>(?:sk-|hf_|ghp_|github_pat_|glpat-|xox[bp]-|AKIA)(?=[\w-]*[A-Z\d])[A-Za-z\d][\w-]{15,})"
)
_QUOTED = r""""(?:[^"\\\n]|\\.){1,500}"|'(?:[^'\n]|''){1,500}'(?!')"""
# A key and its value, as in a printed dict, dataclass or YAML file.
_PRINTED = re.compile(rf"""(?m)(?<![\w-])([\w-]{{1,64}})(["']?: |=)({_QUOTED}|\w\S{{5,500}}$)""")
_REFERENCE = re.compile(r"<env:(\w+)>")
_CREDENTIAL_TOKEN = re.compile(
    r"(^|_)(api|access|auth|bearer|refresh|session|secret|private|hub|hf|huggingface|wandb|github|gitlab|slack"
    r"|neptune|comet|mlflow|databricks|kaggle|aws)_token$"
)
_VOCABULARY = re.compile(r"(^|_)(pad|[bes]os|eot|unk|cls|sep|mask|start|end|stop|special|image|per)_token$")
# A long user name is a token, except in Azure's URIs, where it is the container.
_USER_INFO = re.compile(
    r"""(://[^:/@\s]*:)(?:[^\s/]*|(?![\d:\]]+\W)[^\s@'",]*)@|(?<!abfs)(?<!abfss)(://)[^:/@\s]{20,}@"""
)
_IN_A_QUERY = re.compile(r"([?&;][\w-]*(?:token|password|pwd|secret|signature|sig|key)=)[^&;\s'\"]+", re.IGNORECASE)


def masked_uri(text: str) -> str:
    """The text, without the credentials of any URI, connection string or header in it."""
    text = _EMBEDDED.sub(lambda match: (match["lead"] or "") + MASK, text)
    if "://" not in text:
        return text
    return _IN_A_QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(rf"\1\2{MASK}@", text))


def masked(value: Any, name: str = "") -> Any:
    """A plain config, or one value of it under its name."""
    if isinstance(value, Mapping):
        return {key: masked(item, name if _is_secret(name) else str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, named) for item, named in _named_items(value, name)]
    if _is_secret(name) and (isinstance(value, str) or ("pass" in name.lower() and type(value) is int)):
        return MASK
    return masked_uri(value) if isinstance(value, str) else value


def may_be_replaced(value: Any, name: str) -> bool:
    """Tell whether a resume may have another value here, as it may for a password.

    A name like `label_token` is masked to be safe, but may well be a constant of the training.
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    is_any_token = words.endswith("_token") and not _CREDENTIAL_TOKEN.search(words)
    return not is_any_token or has_references(value) or (isinstance(value, str) and masked_uri(value) != value)


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, name if _is_secret(name) else key)
    elif isinstance(value, list):
        for item, named in _named_items(value, name):
            yield from secrets_in(item, named)
    elif (shown := masked(value, name)) != value and isinstance(value, str | int):
        # What the mask has replaced may also be printed by itself, and so may each line of a block.
        parts = re.fullmatch("(.*)".join(map(re.escape, shown.split(MASK))), str(value), re.DOTALL)
        lines = (line.strip() for part in (parts.groups() if parts else ()) for line in part.splitlines())
        yield from (line for line in lines if len(line) >= _SHORTEST_SECRET_IN_TEXT)


def _named_items(items: Sequence[Any], name: str) -> Iterator[tuple[Any, str]]:
    """In a command line, a word is named by the flag before it."""
    for before, item in pairwise(["", *items]):
        is_flagged = isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before) and not str(item).startswith("--")
        yield item, before if is_flagged and not _is_secret(name) else name


def by_reference(value: Any, name: str = "") -> Any:
    """With each secret that came from the environment replaced by its variable's name, for the search folder."""
    if isinstance(value, Mapping):
        return {key: by_reference(item, name if _is_secret(name) else str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(by_reference(item, named) for item, named in _named_items(value, name))
    if not isinstance(value, str) or masked(value, name) == masked_source(value, ()) == value:
        return value
    parts = {value, value.partition("=")[2], *secrets_in(value, name)} - {""}
    for variable, text in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if text in parts and (len(text) >= _SHORTEST_SECRET_IN_TEXT or _is_secret(variable)):
            value = value.replace(text, f"<env:{variable}>")
    return value


def has_references(value: Any) -> bool:
    return bool(_REFERENCE.search(str(value)))


def from_the_environment(value: Any) -> Any:
    """Undoes `by_reference`."""
    if isinstance(value, dict):
        return {key: from_the_environment(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(from_the_environment, value))
    try:
        return _REFERENCE.sub(lambda found: os.environ[found[1]], value) if type(value) is str else value
    except KeyError as missing:
        problem = f"this search took a secret from the environment variable {missing.args[0]}, which is not set"
        raise refusal(problem, "set it again") from None


def secrets_in_the_environment() -> list[str]:
    own = ("PWD", "OLDPWD")
    return [secret for name, value in os.environ.items() if name not in own for secret in _in_a_variable(name, value)]


@lru_cache(1024)
def _in_a_variable(name: str, value: str) -> tuple[str, ...]:
    return tuple(secrets_in(value, name))


_of_this_process = cache(secrets_in_the_environment)


def masked_text(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted({*secrets, *_of_this_process()}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return masked_uri(_PRINTED.sub(lambda pair: pair[1] + pair[2] + MASK if _is_secret(pair[1]) else pair[0], text))


def masked_words(words: Sequence[str], secrets: Iterable[str] = ()) -> list[str]:
    """A command line, in which a secret follows its flag either as the next word or after `=`."""
    return [masked_source(word, secrets) for word in masked(list(words))]


def masked_source(text: str, secrets: Iterable[str]) -> str:
    """An experiment file, where even a short secret is known by its key or flag."""

    def mask(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}{MASK if _is_secret(match[1]) else re.sub(pair, mask, match[3])}"

    nested = r"\[[^]\n]*]|\{(?:[^{}\n]|\{[^{}\n]*})*}"
    pair = rf"""([\w-]+)(["']?(?::[ \t]+|=))("(?:[^"\\\n]|\\.)*"|'(?:[^'\n]|'')*'|{nested}|[^\s,{{}}\[\]]+)"""
    block = r"(?m)^( *)([\w-]+):[ \t]*(?:[|>][-+\d]*)?((?:\n\1(?: +|- ).*)+)"
    text = re.sub(block, _masked_block, masked_text(text, secrets))
    flagged = r"""(?<![\w-])(--?\w[\w-]*)(["']?,?\s+(?:- +)?)(?!--)("[^"\n]*"|'[^'\n]*'|[^\s,\]"']+)"""
    text = re.sub(flagged, lambda found: found[1] + found[2] + MASK if _is_secret(found[1]) else found[0], text)
    return re.sub(pair, mask, text)


def _masked_block(match: re.Match[str]) -> str:
    """A key whose value is on the lines below it."""
    if _is_secret(match[2]):
        return f"{match[1]}{match[2]}: {MASK}"
    return match[0][: match.start(3) - match.start()] + re.sub(match.re, _masked_block, match[3])


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)
