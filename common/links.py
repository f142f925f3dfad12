"""Which names belong together, such as the files and ids of one photo."""

from collections.abc import Iterable


class Links:
    """Union-find. A group is known by its root: the first of its names in sorted order."""

    def __init__(self) -> None:
        self.parent: dict[str, str] = {}  # a root has none

    def root(self, name: str) -> str:
        passed = []
        while name in self.parent:
            passed.append(name)
            name = self.parent[name]
        self.parent.update(dict.fromkeys(passed, name))  # so that the next search is short
        return name

    def join(self, names: Iterable[str]) -> None:
        roots = sorted(set(map(self.root, names)))
        for other in roots[1:]:
            self.parent[other] = roots[0]
