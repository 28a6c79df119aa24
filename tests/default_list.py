"""Reads default_list.txt, which names the exhaustive tests that every run includes."""

import functools
import pathlib
import re
from typing import NamedTuple


class Entry(NamedTuple):
    module: str
    tests: str  # The name of a class.
    function: str
    terms: tuple[str, ...]

    def names(self, tests, method):
        """`method` is one case of the class `tests`, as absl numbers them."""
        if (tests.__module__, tests.__name__) != self[:2] or self.function not in (
            method,
            getattr(tests, method).__name__,
        ):
            return False
        return all(re.search(rf"(?<!\w){re.escape(term)}(?!\w)", arguments(tests, method)) for term in self.terms)


def arguments(tests, method):
    """Without quotes or spaces after commas and colons, and with types by their bare names."""
    _, _, text = tests(method).id().partition(" ")
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>|(?<=[,:]) |'", r"\1", text)


def parse(text):
    entries = []
    for line in text.splitlines():
        words = line.partition("#")[0].split()
        if words and not line[0].isspace():
            path, tests = words
            module = "tests." + path.removesuffix(".py").replace("/", ".")
        elif words:
            entries.append(Entry(module, tests, words[0], tuple(words[1:])))
    return entries


@functools.cache
def entries():
    return parse(pathlib.Path(__file__).with_suffix(".txt").read_text())
