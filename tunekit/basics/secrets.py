"""Keep passwords and tokens out of everything that is shown or shared. Trials and resumes still get them.

A secret is known by its name, such as `api_key`, or by its shape, such as the password in a URI. What is shown has
`***` in its place. The search folder has `<env:NAME>` in place of a secret that came from the environment, so that a
resume can look it up again.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from tunekit.basics.errors import refusal

MASK = "***"
_SHORTEST_SECRET_IN_TEXT = 6
"""A shorter one would match ordinary words and numbers."""
_REFERENCE = re.compile(r"<env:(?P<variable>\w+)>")

# These patterns recognise a secret by its name, in snake case.
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|pass(w(or)?d|phrase)s?|pwd|credentials?|auth(orization)?|token|cookie|secret_key_base"
    r"|(db|database|user|admin|smtp|mail|redis|proxy)_pass|(api|access|auth|hf)_tokens"
    r"|(api|access|secret|private|account|license|auth|signing|encryption|master|subscription|service|ssh|app"
    r"|wandb|openai|anthropic|gemini|cohere|mistral|groq|comet|neptune|kaggle|hf|aws|azure|gcp)_?keys?(_id)?)$"
)
_CREDENTIAL_TOKEN = re.compile(
    r"(^|_)(api|access|auth|bearer|refresh|session|secret|private|hub|hf|huggingface|wandb|github|gitlab|slack"
    r"|neptune|comet|mlflow|databricks|kaggle|aws)_token$"
)
_TOKENIZERS_TOKEN = re.compile(r"(^|_)(pad|[bes]os|eot|unk|cls|sep|mask|start|end|stop|special|image|per)_token$")

# These patterns recognise a secret by its shape.
_EMBEDDED = re.compile(
    r"(?P<lead>\b(?i:password|passwd|pwd|secret|accountkey|sharedaccesskey|api[_-]?key)=|\bBearer +"
    r"|\b(?i:authorization: *(?:basic|token) +|x-api-key: *))(?P<value>'[^'\n]+'|[^\s;&'\",}]+)"
    r"|\b(?P<key>(?:sk-|hf_|ghp_|github_pat_|glpat-|xox[bp]-|AKIA)(?=[\w-]*[A-Z\d])[A-Za-z\d][\w-]{15,})"
)
"""This matches a value in a connection string or a header, and a key that shows by its prefix what it is."""
_USER_INFO = re.compile(
    r"""(://[^:/@\s]*:)(?:[^\s/]*|(?![\d:\]]+\W)[^\s@'",]*)@|(?<!abfs)(?<!abfss)(://)[^:/@\s]{20,}@"""
)
"""This matches a URI's password. A long user name is a token too, except in Azure's URIs, where it is the container."""
_IN_A_QUERY = re.compile(r"([?&;][\w-]*(?:token|password|pwd|secret|signature|sig|key)=)[^&;\s'\"]+", re.IGNORECASE)

# These patterns find a name and its value in a text.
_QUOTED = r""""(?:[^"\\\n]|\\.){1,500}"|'(?:[^'\n]|''){1,500}'(?!')"""
_PRINTED_PAIR = re.compile(
    rf"""(?m)(?<![\w-])(?P<name>[\w-]{{1,64}})(?P<separator>["']?: |=)(?P<value>{_QUOTED}|\w\S{{5,500}}$)"""
)
"""This matches a pair in a printed dict, dataclass or YAML file."""
_IN_BRACKETS = r"\[[^]\n]*]|\{(?:[^{}\n]|\{[^{}\n]*})*}"
_SOURCE_PAIR = (
    r"""(?P<name>[\w-]+)(?P<separator>["']?(?::[ \t]+|=))"""
    rf"""(?P<value>"(?:[^"\\\n]|\\.)*"|'(?:[^'\n]|'')*'|{_IN_BRACKETS}|[^\s,{{}}\[\]]+)"""
)
"""This matches `name: value` and `name=value`, however short the value is."""
_FLAG_AND_WORD = (
    r"""(?<![\w-])(?P<name>--?\w[\w-]*)(?P<separator>["']?,?\s+(?:- +)?)(?!--)"""
    r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s,\]"']+)"""
)
"""This matches `--name value`, also as two items of a list."""
_YAML_BLOCK = r"(?m)^(?P<indent> *)(?P<name>[\w-]+):[ \t]*(?:[|>][-+\d]*)?(?P<body>(?:\n(?P=indent)(?: +|- ).*)+)"
"""This matches a key whose value is on the lines below it."""


# Secrets in configs


def masked(value: Any, name: str = "") -> Any:
    """Return a plain config, or one of its values under its name, with `***` in place of each secret."""
    if isinstance(value, Mapping):
        return {key: masked(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, item_name) for item, item_name in _named_items(value, name)]
    if _is_secret_as_a_whole(value, name):
        return MASK
    if isinstance(value, str):
        return masked_uri(value)
    return value


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Yield the texts that `masked` would hide, so that they can also be masked where a trial prints them."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, _inner_name(name, key))
    elif isinstance(value, list):
        for item, item_name in _named_items(value, name):
            yield from secrets_in(item, item_name)
    elif isinstance(value, str | int):
        for part in _hidden_parts(value, name):
            # Each line of a secret with several may be printed by itself.
            lines = map(str.strip, part.splitlines())
            yield from (line for line in lines if len(line) >= _SHORTEST_SECRET_IN_TEXT)


def _hidden_parts(value: str | int, name: str) -> Sequence[str]:
    """Return the parts of the value that `masked` replaces, such as only the password of a URI.

    They are worked out from what `masked` shows, so that the two can never disagree about what is secret.
    """
    shown = masked(value, name)
    if shown == value:
        return ()
    with_a_group_for_each_mask = "(.*)".join(map(re.escape, shown.split(MASK)))
    match = re.fullmatch(with_a_group_for_each_mask, str(value), re.DOTALL)
    if not match:
        return ()
    return match.groups()


def may_be_replaced(value: Any, name: str) -> bool:
    """Tell whether a resume may have another value for this masked constant, as it may for a password.

    A name like `label_token` is masked to be safe, but may well be a constant of the training. Such a value may only be
    replaced if it came from the environment, or has the shape of a credential.
    """
    words = _snake_case(name)
    may_be_no_credential = words.endswith("_token") and not _CREDENTIAL_TOKEN.search(words)
    if not may_be_no_credential:
        return True
    return has_references(value) or (isinstance(value, str) and masked_uri(value) != value)


def _is_secret_as_a_whole(value: Any, name: str) -> bool:
    """Tell whether the name makes this value a secret. Any text can be one, but an integer only as a password."""
    if not _is_secret(name):
        return False
    return isinstance(value, str) or (type(value) is int and "pass" in name.lower())


def _inner_name(outer: str, key: Any) -> str:
    """Return the name by which to judge a nested value. That is its key, but all under a secret's name is secret."""
    if _is_secret(outer):
        return outer
    return str(key)


def _named_items(items: Sequence[Any], name: str) -> Iterator[tuple[Any, str]]:
    """Yield each item of a list with the name by which to judge it.

    That is the list's own name. But the list may be a command line, in which a word is named by the flag before it.
    """
    for before, item in pairwise(["", *items]):
        follows_a_flag = isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before)
        if follows_a_flag and not str(item).startswith("--"):
            yield item, _inner_name(name, before)
        else:
            yield item, name


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    """Tell whether this is the name of a secret, such as `apiKey` or `--hf-token`. A tokenizer's `pad_token` is not."""
    words = _snake_case(name)
    return bool(_SECRET_NAME.search(words)) and not _TOKENIZERS_TOKEN.search(words)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


# Secrets from the environment


def by_reference(value: Any, name: str = "") -> Any:
    """Return the value for the search folder, with `<env:NAME>` in place of each secret from the environment."""
    if isinstance(value, Mapping):
        return {key: by_reference(item, _inner_name(name, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(by_reference(item, item_name) for item, item_name in _named_items(value, name))
    if isinstance(value, str) and _holds_a_secret(value, name):
        return _text_by_reference(value, name)
    return value


def _holds_a_secret(text: str, name: str) -> bool:
    """Tell whether the text is a secret by its name, or has one in it, as `--token=abc` does."""
    return bool(masked(text, name) != text or masked_source(text, ()) != text)


def _text_by_reference(text: str, name: str) -> str:
    """Put `<env:NAME>` in place of each secret in the text that is the value of an environment variable.

    The search folder then holds no secret, and a resume can still look it up.
    """
    _, _, after_an_equals_sign = text.partition("=")
    secrets = {text, after_an_equals_sign, *secrets_in(text, name)} - {""}
    # The longest comes first, since one variable's value may be a part of another's.
    for variable in sorted(os.environ, key=lambda variable: -len(os.environ[variable])):
        content = os.environ[variable]
        is_no_coincidence = len(content) >= _SHORTEST_SECRET_IN_TEXT or _is_secret(variable)
        if content in secrets and is_no_coincidence:
            text = text.replace(content, f"<env:{variable}>")
    return text


def has_references(value: Any) -> bool:
    """Tell whether `<env:NAME>` stands for a secret anywhere in the value."""
    return bool(_REFERENCE.search(str(value)))


def from_the_environment(value: Any) -> Any:
    """Undo `by_reference`: return the value with the secret itself in place of each `<env:NAME>`."""
    if isinstance(value, dict):
        return {key: from_the_environment(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(from_the_environment, value))
    if type(value) is str:
        return _REFERENCE.sub(_look_up, value)
    return value


def _look_up(reference: re.Match[str]) -> str:
    """Return the secret for which `<env:NAME>` stands, or refuse to go on without it."""
    variable = reference["variable"]
    if variable not in os.environ:
        problem = f"this search took a secret from the environment variable {variable}, which is not set"
        raise refusal(problem, "set it again")
    return os.environ[variable]


def secrets_in_the_environment() -> list[str]:
    """Return the secrets in all environment variables, so that they can be masked wherever they are printed."""
    secrets: list[str] = []
    for name, value in os.environ.items():
        if name not in ("PWD", "OLDPWD"):  # These are named like passwords, but are the shell's folders.
            secrets += _secrets_in_a_variable(name, value)
    return secrets


@lru_cache(maxsize=1024)
def _secrets_in_a_variable(name: str, value: str) -> tuple[str, ...]:
    return tuple(secrets_in(value, name))


_secrets_of_this_process = cache(secrets_in_the_environment)


# Secrets in text


def masked_uri(text: str) -> str:
    """Return the text without the credentials of any URI, connection string or header in it."""
    text = _EMBEDDED.sub(rf"\g<lead>{MASK}", text)
    if "://" not in text:
        return text
    text = _USER_INFO.sub(rf"\1\2{MASK}@", text)
    return _IN_A_QUERY.sub(rf"\1{MASK}", text)


def masked_text(text: str, secrets: Iterable[str]) -> str:
    """Return a log or a message without these secrets, the environment's, or any that its name or shape gives away."""
    # The longest comes first, since one secret may be a part of another.
    for secret in sorted({*secrets, *_secrets_of_this_process()}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return masked_uri(_PRINTED_PAIR.sub(_masked_pair, text))


def masked_words(words: Sequence[str], secrets: Iterable[str] = ()) -> list[str]:
    """Return a command line without its secrets. One may follow its flag as the next word, or after `=`."""
    return [masked_source(word, secrets) for word in masked(list(words))]


def masked_source(text: str, secrets: Iterable[str]) -> str:
    """Return the text of an experiment file, or of a setting such as one of `--set`, without its secrets.

    Such text is printed by `check`, quoted in messages and uploaded to MLflow. Here even a short secret is known, by
    its key or flag.
    """
    text = masked_text(text, secrets)
    text = re.sub(_YAML_BLOCK, _masked_block, text)
    text = re.sub(_FLAG_AND_WORD, _masked_pair, text)
    return re.sub(_SOURCE_PAIR, _masked_nested_pair, text)


def _masked_pair(pair: re.Match[str]) -> str:
    """Return the matched name and value, with the value masked if the name is that of a secret."""
    if _is_secret(pair["name"]):
        return pair["name"] + pair["separator"] + MASK
    return pair[0]


def _masked_nested_pair(pair: re.Match[str]) -> str:
    """Mask a secret's value. Any other value is searched for pairs of its own, as in `db: {password: abc}`."""
    if _is_secret(pair["name"]):
        return _masked_pair(pair)
    return pair["name"] + pair["separator"] + re.sub(_SOURCE_PAIR, _masked_nested_pair, pair["value"])


def _masked_block(block: re.Match[str]) -> str:
    """Mask all the lines below a secret's key in YAML. Those below any other key are searched for blocks in turn."""
    if _is_secret(block["name"]):
        return f"{block['indent']}{block['name']}: {MASK}"
    first_line = block[0].removesuffix(block["body"])
    return first_line + re.sub(_YAML_BLOCK, _masked_block, block["body"])
