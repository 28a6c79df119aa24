"""Parses the text of one kernel."""

import collections
import functools
import re

from tests.emulator.machine import Unmodelled

_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_NAME = re.compile(r"[%$\w]+")
_SYMBOL = re.compile(r"\.(?:param|shared|local|global|const) [^;,()]*?([\w$]+)(?:\[\d*\])?\s*[;,)=]")


class Instruction:
    """A register that braces declare gets their number added to its name, so that names are unique."""

    def __init__(self, program, text, scope):
        self.program, self._text, self._scope = program, text, scope
        self.guard, self.name, self._rest = _INSTRUCTION.fullmatch(text).groups()
        self.guard = self.guard and self._resolved(self.guard)
        self.parts = self.name.split(".")
        self.needs_all_lanes = "sync" in self.parts or "aligned" in self.parts

    def _resolved(self, text):
        return _NAME.sub(lambda name: self._scope.get(name[0], name[0]), text) if self._scope else text

    @functools.cached_property
    def operands(self):
        return _OPERAND.findall(self._resolved(self._rest))

    def allow(self, *parts):
        """Refuses a modifier that might change what the instruction means."""
        if unknown := set(self.parts[1:]).difference(parts):
            raise Unmodelled(f".{unknown.pop()} in {self}")

    def __str__(self):
        return " ".join(self._text.split())


class Program:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.MULTILINE)
        head, body = re.search(r"\.entry(.*?)\n\{(.*?)\n\}\s*(?:\.file|\.section|$)", ptx, re.DOTALL).groups()
        self.parameters = re.findall(r"\w+_param_\d+", head)
        self._widths = dict.fromkeys(_SYMBOL.findall(ptx), 64)
        self.instructions, self.labels, self.tables = [], {}, {}
        # A label may be used before it is declared, so instructions are parsed when all names are known.
        scopes, statements, label = [collections.ChainMap()], [], None
        for match in _STATEMENT.finditer(body):
            brace, name, text = match.groups()
            if brace:
                scopes.append(scopes[-1].new_child({"": f"@{match.end()}"})) if brace == "{" else scopes.pop()
            elif name:
                label = self._declare(name, scopes[-1])
                self.labels[label] = len(statements)
            elif text.startswith(".reg"):
                self._declare_registers(text, scopes[-1])
            elif text.startswith(".branchtargets"):
                self.tables[label] = _OPERAND.findall(text)[1:]
            elif text and not text.startswith("."):
                statements.append((text.strip(), scopes[-1] if len(scopes) > 1 else None))
        self.instructions = [Instruction(self, *statement) for statement in statements]

    @staticmethod
    def _declare(name, scope):
        scope[name] = name + scope.get("", "")
        return scope[name]

    def _declare_registers(self, text, scope):
        kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text.strip(), re.DOTALL).groups()
        for stem, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
            for name in [f"{stem}{index}" for index in range(int(count))] if count else [stem]:
                self._widths[self._declare(name, scope) if "" in scope else name] = bits_in(kind)

    def declares(self, name):
        return name in self._widths

    def width(self, name):
        """In bits. Only the special registers are not declared."""
        return self._widths.get(name, 32)


@functools.cache
def bits_in(kind):
    if kind == "pred":
        return 1
    if kind.endswith("x2"):
        return 2 * bits_in(kind[:-2])
    if kind in ("e4m3", "e5m2"):
        return 8
    if not (match := re.fullmatch(r"(?:[bsuf]|bf)(8|16|32|64)", kind)):
        raise Unmodelled(f"the type {kind}")
    return int(match[1])


@functools.lru_cache(2**14)
def elements(operand):
    """The registers of a vector, or the one that is none."""
    return tuple(name.strip() for name in operand.strip("{}").split(","))


def literal(text):
    """Its bits, or None for a name."""
    if text[0] not in "-0123456789":
        return None
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)
