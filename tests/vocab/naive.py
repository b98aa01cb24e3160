"""The merge rule written out directly: every step counts the whole corpus, then rewrites it.

A token is `bytes` and a group is a list. The tests and the benchmark both compare the engine with this.
"""

from collections import Counter

import regex

O200K = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
o200k_words = regex.compile(O200K).findall
graphemes = regex.compile(r"\X").findall


def collapsed(group):
    return group[0] if len(group) == 1 else group


def document(text, words=o200k_words, units=graphemes):
    return [
        collapsed([collapsed([bytes([byte]) for byte in unit.encode()]) for unit in units(word)])
        for word in words(text)
    ]


def runs(group, longest, joinable, found):
    """Append the group's runs to `found`, in the order that breaks ties."""
    for start, member in enumerate(group):
        if type(member) is list:
            runs(member, longest, True, found)
        elif joinable:
            run = (member,)
            for following in group[start + 1 : start + longest]:
                if type(following) is list:
                    break
                run += (following,)
                found.append(run)
    return found


def merged(group, run, joinable):
    result, at = [], 0
    while at < len(group):
        member = group[at]
        if type(member) is list:
            member = collapsed(merged(member, run, True))
        elif joinable and member == run[0] and tuple(group[at : at + len(run)]) == run:
            member = b"".join(run)
            at += len(run) - 1
        result.append(member)
        at += 1
    return result


def is_connected(algorithm, step, disconnected_merges):
    return algorithm == "boundless" or (algorithm == "superbpe" and step >= disconnected_merges)


def train(texts, algorithm, num_merges, n=4, disconnected_merges=None, **splitting):
    documents = [document(text, **splitting) for text in texts]
    disconnected_merges = num_merges // 2 if disconnected_merges is None else disconnected_merges
    merges = []
    for step in range(num_merges):
        connected = is_connected(algorithm, step, disconnected_merges)
        counts = Counter()
        for each in documents:
            counts.update(runs(each, n if algorithm == "bne" else 2, connected, []))
        if not counts:
            break
        merges.append(max(counts, key=lambda run: (len(run) - 1) * counts[run]))  # of equals, max keeps the first
        documents = [merged(each, merges[-1], connected) for each in documents]
    return merges


def encode(text, merges, algorithm, disconnected_merges=0, **splitting):
    group = document(text, **splitting)
    for step, run in enumerate(merges):
        group = merged(group, run, is_connected(algorithm, step, disconnected_merges))
    return flattened(group)


def flattened(member):
    return [token for inner in member for token in flattened(inner)] if type(member) is list else [member]
