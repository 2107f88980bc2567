"""Computes in ATen's ops the random bits that the IR's `Bernoulli` stands for. Integers wrap."""

from torch import Tensor

WORDS = 4  # of 32 bits, for each value of the counter

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 2**32 - 1


def random_bits(seed: Tensor, offset: Tensor, position: Tensor, threads: int, vector: int) -> Tensor:
    turn = position.long() // vector
    drawn = turn // threads * vector + position % vector
    counter = (offset >> 2 & 2**62 - 1) + drawn // WORDS  # a seed or an offset is unsigned
    a, b, c, d = counter & _LOW, counter >> 32, turn % threads, turn.new_zeros(())
    keys = [seed & _LOW, seed >> 32 & _LOW]
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = (second >> 32 ^ b ^ keys[0]) & _LOW, (first >> 32 ^ d ^ keys[1]) & _LOW
        b, d = second & _LOW, first & _LOW
        keys = [key + step for key, step in zip(keys, _KEY_STEPS, strict=True)]
    word = drawn % WORDS
    return a.where(word == 0, b).where(word < 2, c.where(word == 2, d))
