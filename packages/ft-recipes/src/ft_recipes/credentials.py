"""Passwords and tokens inside addresses, which ft uses but never writes down."""

import re
from typing import Any

MASK = "***"
_SCHEME = r"[A-Za-z][\w+.-]{0,30}://"
_IN_TEXT = re.compile(rf"{_SCHEME}\S+")
# A password may hold any character, so after a colon the login reaches to the last @.
# Any part of a query may be a token, whatever its name.
_ADDRESS = re.compile(
    rf"(?P<scheme>{_SCHEME})(?:(?P<login>[^/:?]*:.*|[^/?]*)@)?(?P<place>[^?\s]*)(?:\?(?P<query>\S+))?"
)
# The model reads these settings, so an address in them is part of the data.
_TRAINED_ON = ("system_prompt", "chat_template", "chat_template_kwargs", "added_tokens")


def masked(value: Any) -> Any:
    """A setting, or nested settings, with `***` for the login and the query of each that is an address."""
    if isinstance(value, dict):
        return {key: item if key in _TRAINED_ON else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    if not (isinstance(value, str) and (found := _ADDRESS.fullmatch(value))):
        return value
    if "?" in (found["login"] or ""):  # The @ may be the query's, and then so is all that follows it.
        return f"{found['scheme']}{MASK}@{MASK}"
    login, query = f"{MASK}@" if found["login"] else "", f"?{MASK}" if found["query"] else ""
    return found["scheme"] + login + found["place"] + query


def is_masked(value: Any) -> bool:
    found = _ADDRESS.fullmatch(value) if isinstance(value, str) else None
    return found is not None and MASK in (found["login"], found["query"])


def masked_text(text: str, *addresses: Any) -> str:
    """The secrets of `addresses` are masked even where a library quotes them alone."""
    for found in filter(None, (_ADDRESS.fullmatch(str(address)) for address in addresses)):
        user, _, password = (found["login"] or "").partition(":")
        for secret in filter(None, (found["query"], password or user)):
            text = text.replace(secret, MASK)
    return _IN_TEXT.sub(lambda found: masked(found[0]), text)
