"""The sums of products from which the gain between stored and original values is estimated."""

from typing import NamedTuple

from anyquant.common.arrays import Array, clamp, namespace

_TINY = 1e-30


class Products(NamedTuple):
    """Sums of w * w, q * w and q * q for original values w and stored values q.

    There is one of each for every block, row or column.
    """

    original: Array
    shared: Array
    stored: Array

    @classmethod
    def of(cls, w: Array, q: Array, axis: int) -> "Products":
        xp = namespace(w)
        return cls(*(xp.sum(a * b, axis=axis) for a, b in ((w, w), (q, w), (q, q))))

    def plus(self, other: "Products") -> "Products":
        return Products(*(a + b for a, b in zip(self, other, strict=True)))

    def total(self) -> "Products":
        return Products(*(namespace(each).sum(each) for each in self))

    def scaled(self, factors: Array) -> "Products":
        """Return the sums that the original values would give if multiplied by ``factors``."""
        return Products(self.original * factors**2, self.shared * factors, self.stored)

    @property
    def error(self) -> Array:
        return clamp(self.original - 2 * self.shared + self.stored, low=0.0)

    @property
    def cosine(self) -> Array:
        return self.shared / clamp(self.original**0.5 * self.stored**0.5, low=_TINY)

    @property
    def gain_bounds(self) -> tuple[Array, Array]:
        """The slopes of the regression of q on w, and of its inverse, which enclose the true gain.

        The first is 1 if the error is independent of w, as with fine rounding. The second is 1 if
        it is independent of q, as with the best coarse levels. Noise widens the interval, so it
        holds 1 at any bit width. Where q tells nothing about w, it holds every gain.
        """
        xp = namespace(self.shared)
        is_known = (self.shared > _TINY) & (self.original > _TINY)
        one = xp.ones_like(self.shared)
        low = self.shared / xp.where(is_known, self.original, one)
        high = self.stored / xp.where(is_known, self.shared, one)
        return xp.where(is_known, low, one * _TINY**0.5), xp.where(is_known, high, one / _TINY**0.5)

    @property
    def gain(self) -> Array:
        """The gain nearest to 1 that the values allow."""
        return clamp(namespace(self.shared).ones_like(self.shared), *self.gain_bounds)
