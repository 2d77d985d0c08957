"""Making a failing case smaller, so that its cause can be read from it."""

from dataclasses import MISSING, fields, is_dataclass, replace

# A program is valid only while these stay as they were generated.
FIXED = ("writes", "final_norm", "place", "other")


def shrink(case, still_fails):
    """Make one small change after another, for as long as the case keeps failing."""
    changed = True
    while changed:
        changed, tried = False, 0
        while tried < len(candidates := list(_simpler(case))):
            if still_fails(candidates[tried]):
                case, changed = candidates[tried], True
            else:
                tried += 1
    return case


def _simpler(item):
    """Copies of a dataclass with one field back at its default, or with one statement or call fewer."""
    for field in reversed(fields(item)):
        value = getattr(item, field.name)
        if field.name in FIXED:
            continue
        if field.default is not MISSING and value != field.default:
            yield replace(item, **{field.name: field.default})
        if is_dataclass(value):
            yield from (replace(item, **{field.name: simpler}) for simpler in _simpler(value))
        elif isinstance(value, tuple) and value and is_dataclass(value[0]):
            for items in _simpler_sequences(value, keep_length=field.name == "layers"):
                yield replace(item, **{field.name: items})


def _simpler_sequences(items, keep_length):
    for index, item in reversed(list(enumerate(items))):
        before, after = items[:index], items[index + 1 :]
        if not keep_length:
            yield before + after
        if body := getattr(item, "body", ()):
            yield before + body + after
        yield from ((*before, simpler, *after) for simpler in _simpler(item))
