"""The ways to hand a decoder the bits of two values. Each costs the fewest instructions for some decoder."""

import abc
import itertools
from typing import NamedTuple

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Register


class Pair(NamedTuple):
    """Two values among other bits, from bit `shift` on."""

    bits: Int
    shift: int = 0


class Pairing(abc.ABC):
    """Its pairs are neighbours along K, unless it has its own `paired_alike`."""

    @abc.abstractmethod
    def pairs_in(self, word: Int) -> list[Pair]: ...

    def paired_alike(self, words: list[Int]) -> list[Register]:
        """Eight 16-bit values of x, as `pairs_in` pairs the weights."""
        return [word.value for word in words]

    def load(self, address: Int) -> Pair:
        """Two neighbouring values from shared memory."""
        return self.pairs_in(ptx.ld_shared_unsigned(address, 8))[0]

    def in_byte(self, words: list[Int], byte: Int) -> list[Pair]:
        """The two nibbles in that byte of each word."""
        raise NotImplementedError


class _Bytes(Pairing):
    def pairs_in(self, word: Int) -> list[Pair]:
        return [Pair(word, 0), Pair(word, 16)]

    def load(self, address: Int) -> Pair:
        return Pair(ptx.ld_shared_unsigned(address, 16))


class _Nibbles(Pairing):
    """A pair is either byte of a register's low half, and the decoder works on both at once."""

    def pairs_in(self, word: Int) -> list[Pair]:
        return [Pair(half, shift) for half in (word, word // 2**16) for shift in (0, 8)]

    def in_byte(self, words: list[Int], byte: Int) -> list[Pair]:
        halves = (ptx.prmt(first, second, byte * 0x11 + 0x40) for first, second in itertools.batched(words, 2))
        return [Pair(half, shift) for half in halves for shift in (0, 8)]


class _Doubled(Pairing):
    """Each half of the register starts with a copy of the pair's byte, and gives one of its nibbles."""

    def pairs_in(self, word: Int) -> list[Pair]:
        return [pair for byte in range(4) for pair in self.in_byte([word], Int.of(byte))]

    def in_byte(self, words: list[Int], byte: Int) -> list[Pair]:
        return [Pair(ptx.prmt(word, word, byte * 0x1111)) for word in words]


class _FourApart(Pairing):
    """A nibble of each half, as they lie. Only m16n8k16 can take these, because its x is in registers too."""

    def pairs_in(self, word: Int) -> list[Pair]:
        return [Pair(word, shift) for shift in range(0, 16, 4)]

    def paired_alike(self, words: list[Int]) -> list[Register]:
        return [half.value for at in (0, 1) for half in ptx.prmt_zip(words[at], words[at + 2])]


BYTES, NIBBLES, DOUBLED, FOUR_APART = _Bytes(), _Nibbles(), _Doubled(), _FourApart()
