"""A URL's name, which may be shown, apart from its password and its signature, which may not."""

import re
import urllib.parse
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from dataset_core.errors import URL_PASSWORD
from dataset_core.sources import globs

_PASSWORD = re.compile(URL_PASSWORD)
_WEB_USER = re.compile(r"([^/?]*)@")  # with no password, it is a token
_QUERY = re.compile(r"\?(?=[\w.-]+=)")  # any other ? is a wildcard


class Address(NamedTuple):
    name: str
    user: str = ""  # with the password
    query: str = ""  # with its ?

    @classmethod
    def of(cls, url: str) -> "Address":
        scheme, is_url, rest = url.partition("://")
        if not is_url or scheme == "file":
            return cls(url)
        web = scheme.lower().endswith(("http", "https"))
        user = _PASSWORD.match(rest) or (_WEB_USER.match(rest) if web else None)
        rest = rest[user.end() :] if user else rest
        query = re.search(r"\?", rest) if web else _QUERY.search(rest)
        cut = query.start() if query else len(rest)
        return cls(f"{scheme}://{rest[:cut]}", user[1] if user else "", rest[cut:])

    @property
    def url(self) -> str:
        user = self.user.replace("/", "%2F")  # as in many of Amazon's keys
        return (self.name.replace("://", f"://{user}@", 1) if user else self.name) + self.query

    def with_defaults(self, **options: str) -> "Address":
        given = dict(urllib.parse.parse_qsl(self.query[1:]))
        return self._replace(query="?" + urllib.parse.urlencode(options | given, quote_via=urllib.parse.quote))

    def __repr__(self) -> str:
        return f"Address({self.name!r})"


class Keyring:
    """Gives some patterns names without secrets, and finds the secrets for any name that comes of them."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.names: list[str] = []
        self._exact: dict[str, Address] = {}
        self._folders: dict[str, Address] = {}
        numbers: dict[tuple[str, str], int] = {}
        counts: Counter[str] = Counter()
        for pattern in patterns:
            if Address.of(pattern).name == pattern:
                self.names.append(pattern)
                continue
            for address in map(Address.of, globs.expand_braces(pattern)):
                if (key := (address.name, address.query)) not in numbers:
                    counts[address.name] += 1
                    numbers[key] = counts[address.name]
                name = address.name
                if numbers[key] > 1:  # as with download?id=1 and download?id=2
                    folder, _, last = name.rpartition("/") if name.count("/") > 2 else (name, "", "")
                    name = f"{folder}/({numbers[key]}){last}"
                self.names.append(name)
                self._exact[name] = address
                self._folders.setdefault(globs.split(name)[0].rstrip("/"), address)
        self._plain = set(self.names) - self._exact.keys() if self._exact else set()

    def address(self, name: str) -> Address:
        if name in self._exact:
            return self._exact[name]
        folder = name if self._folders else ""
        while folder and folder not in self._plain:
            if found := self._folders.get(folder):
                return found._replace(name=name)
            folder = folder.rpartition("/")[0]
        return Address.of(name)
