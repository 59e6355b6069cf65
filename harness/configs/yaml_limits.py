"""Limits on a YAML text, checked on its stream of events, before anything is built from it.

An alias counts at its expanded size, since every traversal of the config visits its target again.
"""

from dataclasses import dataclass

from ruamel.yaml import YAML, events

MAX_BYTES, MAX_DEPTH, MAX_VALUES, MAX_SCALAR_CHARACTERS = 2**20, 32, 20_000, 3_000


class LimitError(ValueError):
    """A YAML text exceeds a limit at `line`."""

    def __init__(self, cause: str, event: events.Event) -> None:
        super().__init__(cause)
        self.line = event.start_mark.line + 1


@dataclass
class _NodeSize:
    value_count: int = 1
    character_count: int = 0
    depth: int = 0


def check_limits(text: str) -> None:
    """Raise LimitError if `text` exceeds a limit on depth, value count or length, or has a recursive alias."""
    total, size_by_anchor = _NodeSize(0), dict[str, _NodeSize | None]()
    open_collections: list[tuple[str | None, _NodeSize]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, _NodeSize()))
            size_by_anchor[event.anchor] = None
            _accumulate_size(total, _NodeSize(), len(open_collections), event)
            continue
        if isinstance(event, events.CollectionEndEvent):
            anchor, size = open_collections.pop()
            size.depth += 1
        elif isinstance(event, events.ScalarEvent):
            anchor, size = event.anchor, _NodeSize(character_count=len(event.value))
            if size.character_count > MAX_SCALAR_CHARACTERS:
                raise LimitError(f"a value may have at most {MAX_SCALAR_CHARACTERS:,} characters", event)
            _accumulate_size(total, size, len(open_collections), event)
        elif isinstance(event, events.AliasEvent):
            if (anchor_size := size_by_anchor.get(event.anchor, _NodeSize())) is None:
                raise LimitError(f"the alias *{event.anchor[:40]} is within its own anchor", event)
            anchor, size = None, anchor_size
            _accumulate_size(total, size, len(open_collections), event)
        else:
            continue
        if anchor:
            size_by_anchor[anchor] = size
        for _, parent in open_collections[-1:]:
            parent.value_count += size.value_count
            parent.character_count += size.character_count
            parent.depth = max(parent.depth, size.depth)


def _accumulate_size(total: _NodeSize, size: _NodeSize, depth: int, event: events.Event) -> None:
    total.value_count += size.value_count
    total.character_count += size.character_count
    if depth + size.depth > MAX_DEPTH:
        raise LimitError(f"YAML may be nested at most {MAX_DEPTH} levels deep", event)
    if total.value_count > MAX_VALUES or total.character_count > MAX_BYTES:
        raise LimitError(f"YAML may have at most {MAX_VALUES:,} values and 1 MiB of text, counting aliases", event)
