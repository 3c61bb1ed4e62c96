"""Pairs the entries of a TorchRec checkpoint with a model's weights and their optimizer state."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

Name = tuple[str, ...]

_WRAPPERS = ("module", "_dmp_wrapped_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_MOST_LISTED = 20


@dataclass
class Matches:
    weights: dict[str, str]
    """Their key for each of our names."""
    state: dict[str, dict[str, str]]
    """For each of our names, their key for each of its kinds of state."""
    warmups: list[str]
    theirs_left: list[str]
    ours_left: list[str]

    def state_left(self) -> list[str]:
        return [key for key in self.theirs_left if "state" in key.split(".")]


def listed(names: Collection[str]) -> str:
    shown = [f"'{name}'" for name in names][:_MOST_LISTED]
    return ", ".join(shown) + f" and {len(names) - len(shown)} more" * (len(names) > len(shown)) or "nothing"


def match(theirs: Iterable[str], ours: Iterable[str], renames: Mapping[str, str]) -> Matches:
    """``renames`` replaces parts of their keys. Beyond that, weights may differ by one prefix on either side."""
    keys, own = list(theirs), {_parts(name): name for name in ours}
    if unused := [old for old in renames if not any(_find(_parts(old), _parts(key)) >= 0 for key in keys)]:
        raise ValueError(f"`torchrec_names` has {listed(unused)}, which no key holds. The keys: {listed(keys)}.")
    warmups = [key for key in keys if key.endswith(".warmup") and "state" in key.split(".")]
    keys = [key for key in keys if key not in warmups and "param_groups" not in key.split(".")]

    renamed = {key: _renamed(_parts(key), renames) for key in keys}
    weights = {own[tail]: key for key, (_, tail) in renamed.items() if tail in own}
    # An optimizer's state repeats the weights' names, with its own at the end.
    rest = {key: name for key, (name, _) in renamed.items() if key not in weights.values()}
    aligned = _align(rest, {parts: name for parts, name in own.items() if name not in weights})
    weights |= aligned

    state: dict[str, dict[str, str]] = defaultdict(dict)
    known = {_parts(key): name for name, key in weights.items()}
    root = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*(parts[:-1] for parts in known), strict=False))))
    for key in (key for key in rest if key not in aligned.values()):
        parts, tail = _parts(key), renamed[key][1]
        # A fused table's state has the table's name between the weight's and its own.
        direct = [own[tail[:-end]] for end in (1, 2) if tail[:-end] in own]
        owner = next(iter(direct), None) or _owner(parts[:-1], known, root) or _owner(parts[:-2], known, root)
        if owner:
            state[owner].setdefault(parts[-1], key)
    used = {*weights.values(), *(key for kinds in state.values() for key in kinds.values())}
    left = [key for key in keys if key not in used], [name for name in own.values() if name not in weights]
    return Matches(weights, dict(state), warmups, *left)


def _parts(name: str) -> Name:
    return tuple(part for part in name.split(".") if part and part not in _WRAPPERS)


def _find(part: Name, name: Name) -> int:
    return next((at for at in range(len(name)) if name[at : at + len(part)] == part), -1)


def _renamed(name: Name, renames: Mapping[str, str]) -> tuple[Name, Name]:
    """The new name, and what it has from the replaced part on. The longest part that fits counts."""
    for old in sorted(renames, key=len, reverse=True):
        if (at := _find(_parts(old), name)) >= 0:
            tail = (*_parts(renames[old]), *name[at + len(_parts(old)) :])
            return (*name[:at], *tail), tail
    return name, ()


def _shared(one: Name, other: Name) -> int:
    """How many parts they end with in common."""
    pairs = list(zip(reversed(one), reversed(other), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _align(theirs: Mapping[str, Name], ours: Mapping[Name, str]) -> dict[str, str]:
    """The weights, under the one pair of prefixes that explains most. A tie explains none."""
    by_ending, votes = defaultdict(list), Counter[tuple[Name, Name]]()
    for parts in ours:
        by_ending[parts[-2:]].append(parts)
    for name in theirs.values():
        for parts in {*by_ending[name[-2:]], *by_ending[name[-1:]]}:
            shared = _shared(name, parts)
            votes[name[:-shared], parts[:-shared]] += 1
    ranked = votes.most_common(2)
    if not ranked or (len(ranked) > 1 and ranked[0][1] == ranked[1][1]):
        return {}
    old, new = ranked[0][0]
    moved = {(*new, *name[len(old) :]): key for key, name in theirs.items() if name[: len(old)] == old}
    return {name: moved[parts] for parts, name in ours.items() if parts in moved}


def _owner(entry: Name, weights: Mapping[Name, str], prefix: int) -> str | None:
    """The weight that an optimizer's entry is named after. Either name may have a prefix that the other lacks."""
    if "state" not in entry:
        return None
    entry = entry[entry.index("state") + 1 :]
    fitting = [
        (-shared, len(parts), name)
        for parts, name in weights.items()
        if parts[-1:] == entry[-1:] and (shared := _shared(entry, parts)) >= min(len(entry), len(parts) - prefix)
    ]
    best = sorted(fitting)[:2]
    return best[0][2] if best and (len(best) == 1 or best[0][:2] != best[1][:2]) else None
