"""The user's command line, as `init` rewrites it to take each trial's values."""

import re
import shlex

from tunekit.importers.command.observation import Option

_OVERRIDE = re.compile(r"[+~]*[\w./@]+=.*", re.DOTALL)


class CommandLine:
    def __init__(self, words: list[str], is_for_hydra: bool) -> None:
        self.words = list(words)
        self.placed: set[str] = set()
        """The options that it sets through a placeholder."""
        self._is_for_hydra = is_for_hydra
        if is_for_hydra:  # Hydra takes its overrides only in one row, to which more will be appended.
            self.words[1:] = sorted(self.words[1:], key=lambda word: bool(_OVERRIDE.fullmatch(word)))

    def sets(self, option: Option) -> bool:
        return any(word.partition("=")[0] in self._names_of(option) for word in self.words)

    def place(self, option: Option, placeholder: str) -> None:
        """Set an option to a placeholder, in place of the user's own value, if the command line can set it at all."""
        names = self._names_of(option)
        if not names:
            return
        self.remove(option)
        self.placed.add(option.name)
        new = [names[0], placeholder] if re.match(r"-\w", names[0]) else [f"{names[0]}={placeholder}"]
        subcommands = (at for at, word in enumerate(self.words) if word in option.goes_before)
        at = next(subcommands, len(self.words))
        self.words[at:at] = new

    def remove(self, option: Option) -> None:
        """Take an option and its value out."""
        names = self._names_of(option)
        kept, is_its_value = [], False
        for word in self.words:
            if not is_its_value and word.partition("=")[0] not in names:
                kept.append(word)
            is_its_value = word in names
        self.words = kept

    def _names_of(self, option: Option) -> list[str]:
        return [option.name, f"++{option.name}"] if self._is_for_hydra else option.flags


def can_be_appended(option: Option) -> bool:
    """Tell whether a `style` can pass the option. None can if it has a single hyphen, or goes before a subcommand."""
    return not option.goes_before and all(flag.startswith("--") for flag in option.flags[:1])


def joined(words: list[str]) -> str:
    """Return the words as one line, with quotes only where splitting it again needs them."""
    return " ".join(word if re.fullmatch(r"[\w{}=./+:@,$-]+", word) else shlex.quote(word) for word in words)
