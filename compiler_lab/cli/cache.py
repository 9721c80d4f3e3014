"""`compiler-lab cache`: what the disk cache holds, and emptying it."""

from __future__ import annotations

from collections import defaultdict

from compiler_lab.runtime import cache as disk


def run(action: str) -> int:
    root = disk.root()
    if root.exists() and (problem := disk.why_unsafe(root)):
        print(f"{root} is not used, because {problem}.")
        return 1
    sizes: dict[str, list[int]] = defaultdict(list)
    for entry in disk.entries(root):
        sizes[entry.path.parent.name].append(entry.size)
    total = sum(map(sum, sizes.values()))
    if action == "clear":
        left = disk.evict(root, down_to=0)
        print(f"Removed {(total - left) / 1e6:.1f} MB from {root}.")
        return int(left > 0)
    print(f"{root} holds {total / 1e6:.1f} MB, of at most {disk.limit() / 1e6:g} MB.")
    for kind, found in sizes.items():
        print(f"  {disk.KINDS[kind]}: {len(found)} entries, {sum(found) / 1e6:.1f} MB")
    return 0
