"""The reference arithmetic, on the Array API. Every kernel must give the same codes and scales."""
