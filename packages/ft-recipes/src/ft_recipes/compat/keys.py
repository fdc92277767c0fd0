"""A section of a torchtune config, in which every key must be accounted for."""

import difflib
from dataclasses import dataclass, field
from typing import Any

COMPONENT = "_component_"
_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


@dataclass
class Report:
    differences: list[str] = field(default_factory=list)
    """What ft does in another way."""
    refusals: list[str] = field(default_factory=list)
    """What would change the result if it were left out."""


class Keys:
    """Reading a key removes it, and `finish` refuses those that nobody read."""

    def __init__(self, values: dict[str, Any], report: Report, prefix: str = "") -> None:
        self._values, self._report, self._prefix = dict(values), report, prefix
        self._asked: list[str] = []
        self._sections: list[Keys] = []
        self.component = str(self._values.pop(COMPONENT, None) or "")
        self.kind = self.component.rpartition(".")[2] if self.component.startswith("torchtune.") else ""
        """The component's last name, if it is one of torchtune's own."""

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __bool__(self) -> bool:
        return bool(self.component or self._values)

    def take(self, key: str, default: Any = None) -> Any:
        self._asked.append(key)
        return self._values.pop(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.take(key, default)
        if value is not None and str(value).lower() not in _WORDS:
            self.refuse(key, f"{value!r} is not true or false")
        return _WORDS.get(str(value).lower(), False)

    def count(self, key: str, default: int) -> int:
        value = self.take(key)
        if type(value) is int and value >= 0:
            return value
        if value is not None:
            self.refuse(key, f"{value!r} is not a whole number")
        return default

    def renamed(self, **names: str) -> dict[str, Any]:
        """Those of these keys that are given, under their new names."""
        self._asked += names
        return {new: self.take(old) for old, new in names.items() if old in self}

    def rest(self) -> dict[str, Any]:
        values, self._values = self._values, {}
        return values

    def section(self, key: str) -> "Keys":
        return self._section(key, self.take(key))

    def sections(self, key: str) -> list["Keys"]:
        """One section, or each of a list."""
        value = self.take(key)
        if isinstance(value, list):
            return [self._section(f"{key}.{index}", item) for index, item in enumerate(value)]
        return [] if value is None else [self._section(key, value)]

    def _section(self, key: str, value: Any) -> "Keys":
        if not isinstance(value, dict | None):
            self.refuse(key, f"{value!r} is not a section. Give it keys, such as {COMPONENT}")
        self._sections.append(
            Keys(value if isinstance(value, dict) else {}, self._report, f"{self._prefix}{key}.")
        )
        return self._sections[-1]

    def differs(self, key: str, how: str) -> None:
        self._report.differences.append(f"{(self._prefix + key).rstrip('.')}: {how}.")

    def refuse(self, key: str, why: str) -> None:
        self._report.refusals.append(f"{(self._prefix + key).rstrip('.')}: {why}.")

    def differs_unless(self, key: str, same: Any, how: str) -> None:
        if self.take(key) not in (None, same):
            self.differs(key, how)

    def refuse_unless(self, key: str, same: Any, why: str) -> None:
        if self.take(key) not in (None, same):
            self.refuse(key, why)

    def refuse_component(self, fix: str) -> None:
        self.refuse("", f"ft has nothing in place of {self.component or 'a missing ' + COMPONENT}. {fix}")
        self.rest()

    def finish(self) -> None:
        for section in self._sections:
            section.finish()
        for key in map(str, self.rest()):
            likely = difflib.get_close_matches(key, self._asked, n=1, cutoff=0.75)
            advice = f"Did you mean {self._prefix}{likely[0]}? If not, remove" if likely else "Remove"
            self.refuse(key, f"ft has no such setting. {advice} it, as with '~{self._prefix}{key}'")
