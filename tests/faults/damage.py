"""Ways to damage a file. Each takes the file and a random generator."""

import os
import re


def delete(file, _):
    file.unlink()


def empty(file, _):
    file.write_bytes(b"")


def cut(file, rng):
    os.truncate(file, rng.randrange(1, file.stat().st_size))


def flip(file, rng):
    """Flips one bit. In a JSON document it turns a digit into another, so that the document still parses."""
    data = bytearray(file.read_bytes())
    start = data.find(b'"version": ') + 12
    digits = [at for at in range(start, len(data)) if data[at] in b"23456789"] if data.startswith(b'{"') else []
    # The last of a float's 17 digits may change without changing the number.
    digits = [at for at in digits if not re.fullmatch(rb"\d{14}", data[at - 14 : at])]
    data[rng.choice(digits or range(len(data)))] ^= 1
    file.write_bytes(data)


def rot(file, rng):
    """Flips a bit as a failing disk would: the file's size and time stay."""
    before = file.stat()
    flip(file, rng)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = (delete, empty, cut, flip)
