"""Parses the text of one kernel."""

import dataclasses
import re

_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")


@dataclasses.dataclass
class Instruction:
    name: str
    parts: list  # The name, cut at its dots.
    operands: list
    guard: str | None
    scope: int

    def __str__(self):
        return f"{self.name} {', '.join(self.operands)}"


class Program:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.MULTILINE)
        head, body = re.search(r"\.entry(.*?)\n\{(.*?)\n\}\s*(?:\.file|\.section|$)", ptx, re.DOTALL).groups()
        self.pointers = re.findall(r"(\w+_param_\d+)\b(?!\[)", head)
        self.tensor_maps = re.findall(r"(\w+_param_\d+)\[", head)
        self.threads = int(re.search(r"\.(?:max|req)ntid (\d+)", head)[1])
        self.cluster_size = int((re.search(r"\.reqnctapercluster (\d+)", head) or [0, 1])[1])
        self.instructions, self._labels, self.tables = [], {}, {}
        scopes, label = [0], None
        for match in _STATEMENT.finditer(body):
            brace, name, text = match.groups()
            if brace:
                scopes.append(match.end()) if brace == "{" else scopes.pop()
            elif name:
                label = name
                self._labels[name, scopes[-1]] = len(self.instructions)
            elif text.startswith(".branchtargets"):
                self.tables[label] = _OPERAND.findall(text)[1:]
            elif text and not text.startswith("."):
                guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text.strip(), re.DOTALL).groups()
                self.instructions.append(Instruction(name, name.split("."), _OPERAND.findall(rest), guard, scopes[-1]))

    def target(self, label, scope):
        return self._labels[(label, scope) if (label, scope) in self._labels else (label, 0)]


def elements(operand):
    """The registers of a vector, or the one that is none."""
    return [name.strip() for name in operand.strip("{}").split(",")]
