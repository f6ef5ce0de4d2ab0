"""A mapping that cannot grow without end, for a run that lasts hours."""

from collections import OrderedDict


class Recent[Key, Value](OrderedDict[Key, Value]):
    """Keeps the `most` entries that were `put` last."""

    def __init__(self, most: int = 4096) -> None:
        self._most = most

    def put(self, key: Key, value: Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)
