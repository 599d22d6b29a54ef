"""Checks a JSON value against a shape, and allows keys that the shape does not have.

| shape          | the value is                                           |
| int, str, ...  | of that type; a bool is no int, and an int is a float  |
| {"key": shape} | an object with at least these keys                     |
| [shape]        | a list that is not empty, with all items of that shape |
| (shape, ...)   | of one of these shapes                                 |
| anything else  | equal to it, as for None, True, [] or "ggsq"           |
"""


def mismatches(value, shape, path="$"):
    """Returns a line for each place where the value is not of the shape."""
    if isinstance(shape, dict) and isinstance(value, dict):
        lines = [f"{path}.{key} is missing" for key in shape if key not in value]
        for key in sorted(shape.keys() & value.keys()):
            lines += mismatches(value[key], shape[key], f"{path}.{key}")
        return lines
    if isinstance(shape, list) and isinstance(value, list) and shape and value:
        return [line for item in value for line in mismatches(item, shape[0], f"{path}[]")]
    if isinstance(shape, tuple):
        return min((mismatches(value, option, path) for option in shape), key=len)
    if isinstance(shape, type):
        fits = type(value) is shape or (shape is float and type(value) is int)
    else:
        fits = type(value) is type(shape) and value == shape
    return [] if fits else [f"{path} is {value!r}, and should be {shape!r}"]


def check(value, shape):
    lines = mismatches(value, shape)
    assert not lines, "\n".join(lines)
