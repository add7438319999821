"""The shape of a TPU's vector registers, which a kernel's blocks are whole numbers of."""

SUBLANES = 8
LANES = 128


def power_of_two(least: int) -> int:
    """The smallest that is `least` or more."""
    return 1 << (least - 1).bit_length()
