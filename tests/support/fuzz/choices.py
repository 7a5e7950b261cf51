"""Bytes read as a series of choices, so that a fuzzer's mutations change structure, not syntax."""

import copy
import json

NUMBERS = [0, 1, -1, 2, 3, 4, 7, 8, 9, 16, 17, 32, 33, 64, 127, 128, 255, 2**16, 2**31, 2**32]
NUMBERS += [2**58, 2**63, 2**64, -(2**63), 10**30, 10**400, 0.0, 1.0, 8.0, -0.5, 1e-300, 1e300]
NUMBERS += [float("nan"), float("inf")]
TEXTS = ["", " ", "w", "é", "\ud800", "\0", "\x1b[2J", "..", "/", "x" * 300]
OTHERS = [None, True, False, [], {}, [[]], [None], [1, 1], [0], {"kind": None}]


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        number = next(self._bytes, 0)
        return (number if count <= 256 else number << 8 | next(self._bytes, 0)) % count

    def pick(self, options):
        return options[self.below(len(options))]

    def rarely(self):
        return self.below(8) == 7

    def raw(self, most):
        return bytes(self.below(256) for _ in range(self.below(most + 1)))

    def text(self, words, most=6):
        return "".join(
            self.raw(3).decode(errors="ignore") if self.rarely() else self.pick(words)
            for _ in range(self.below(most + 1))
        )

    def changed(self, document, words=()):
        """A JSON value with up to three of its parts removed, replaced, moved or nested."""
        root = [json.loads(json.dumps(document))]
        for _ in range(self.below(4)):
            places = list(_places(root))
            holder, key = self.pick(places)
            other_holder, other_key = self.pick(places)
            other = copy.deepcopy(other_holder[other_key])
            match self.below(8):
                case 0 if holder is not root:
                    del holder[key]
                case 1:
                    holder[key] = other
                case 2 if isinstance(holder, dict):
                    holder[self.pick([*words, *TEXTS])] = self.pick([holder[key], other])
                case 3:
                    holder[key] = self.pick([*words, *TEXTS])
                case 4:
                    holder[key] = copy.deepcopy(self.pick(OTHERS))
                case 5 if type(holder[key]) is int:
                    holder[key] += self.pick([1, -1, holder[key]])
                case _:
                    holder[key] = self.pick(NUMBERS)
        return root[0]

    def encoded(self, document, words=()):
        """The same as bytes, now and then with damage to the text itself."""
        return self.damaged(json.dumps(self.changed(document, words)).encode())

    def damaged(self, data):
        if not self.rarely():
            return data
        start = self.below(len(data) + 1)
        end = start + self.below(9)
        depth = self.pick([70, 600, 5000])
        nest = b"[" * depth + b"]" * depth
        patch = self.pick([self.raw(8), data[start:end] * 2, nest, b"9" * 5000, b""])
        return data[:start] + patch + (b"" if self.rarely() else data[end:])


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
