"""The words on a closed module and on a cluster, and the names of weights."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Sequence

from explorer.analysis.tables import plural
from explorer.drawing import font_metrics
from explorer.drawing.structure import labels
from explorer.drawing.structure.outline import PHASE, REPEAT, UPDATE, Group
from explorer.drawing.structure.vertices import Vertex

_CAPTION_WIDTH = 170
_WORD = re.compile(
    r"LoRA|MoE|ViT|[A-Z][a-z]+2[A-Z][a-z]+\d*|[A-Z][a-z]?[a-z]?LU|U?(?:[A-Z][a-z]+)?(?:Net|NeXt)(?![a-z])|[123][dD](?![a-z])"
    r"|[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+(?:\d+(?![dD\d]))?|\d+"
)
_ONE_WORD = re.compile("[A-Z]{2,}[a-z]{1,4}(?<!Head|Neck|Stem|Cell|Unit|Loss)")  # such as MBConv
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # which are not learnt


def times(count: int) -> str:
    return f" ×{count}" if count > 1 else ""


def kind_label(group: Group) -> str:
    """Returns the group's name, without its count and regardless of the author's label."""
    if group.title or group.words:
        return group.title or group.words
    if group.kind == PHASE:
        return group.key.title()
    if group.kind == UPDATE:
        return "Update"
    if group.is_layer:
        return labels.layer_label(group.kind, group.vertices)
    kind = "Block" if group.kind == REPEAT or group.is_container else group.kind.lstrip("_")
    if group.kind == REPEAT and len(group.children) == 2:
        blocks = (x for x in group.children if isinstance(x, Group) and not x.is_layer)
        names = [x.label or kind_label(x) for x in blocks]
        if names[1:] == names[:1] != []:
            return f"{names[0]} pair"
    around = group.vertices[0].origin.scopes[-1:]
    if group.kind == REPEAT and any(scope.kind in labels.RECURRENT for scope in around):
        kind = "Step"
    return f"∂ {kind}" if group.phase == "backward" else kind


def class_in_words(kind: str) -> str:
    """Returns "Feature pyramid network" for FeaturePyramidNetwork. Acronyms keep their case."""
    words = _WORD.findall(kind.strip("_").replace("_", " "))
    is_latin = "".join(words) == re.sub("[_ ]", "", kind)
    if not is_latin or _ONE_WORD.fullmatch(kind):
        return kind
    rest = (word.lower() if word.istitle() and len(word) > 2 else word for word in words[1:])
    return " ".join([words[0][:1].upper() + words[0][1:], *rest]) if words else kind


def name_in_words(path: str) -> str:
    """Returns "query embed" for "decoder.query_embed.weight"."""
    return path.removesuffix(".weight").rpartition(".")[2].replace("_", " ").strip()


def counted(name: str, count: int, are_alike: bool) -> str:
    """Returns "Block ×3" for identical copies, and "3 Blocks" otherwise."""
    return name + times(count) if are_alike or count == 1 else plural(count, name)


def closed_label(group: Group, are_alike: bool) -> tuple[str, str]:
    """Returns a closed group's two label lines. A container is described by its contents."""
    if group.kind != REPEAT and not group.is_container:
        return kind_label(group) + times(group.copies), ""
    parts = [
        (part.label or kind_label(part), part.copies)
        if isinstance(part, Group)
        else (labels.vertex_label(part), 1)
        for part in contents(group)
    ]
    counts: collections.Counter[str] = collections.Counter()
    for label, copies in parts:
        counts[family(label)] += copies
    if len(counts) == 1:
        name = parts[0][0] if len({label for label, _ in parts}) == 1 else next(iter(counts))
        return counted(name, counts.total() * group.copies, are_alike), ""
    if len(parts) == counts.total() <= 3:
        lines = parts[0][0], " ".join(f"+ {family(label)}" for label, _ in parts[1:])
        lines = lines[0], lines[1].replace("BatchNorm", "BN")
    else:
        blocks = {kind_label(x) for x in contents(group) if isinstance(x, Group) and not x.is_layer}
        minor = {x for x in counts if labels.role_of(x) in ("norm", "activation", "op")} - blocks
        weighty = sorted(counts, key=lambda x: (x in minor, x not in blocks))
        main = [name for name in counts if name in weighty[:2]]
        first, second = (counted(name, counts[name], False) for name in main)
        others = counts.total() - sum(counts[name] for name in main)
        lines = first, f"+ {second}" + (f" + {others} more" if others else "")
    return (kind_label(group) + times(group.copies), " ".join(lines)) if group.copies > 1 else lines


def contents(group: Group) -> list[Group | Vertex]:
    found: list[Group | Vertex] = []
    for child in group.children:
        if isinstance(child, Group) and (child.kind == REPEAT or child.is_container):
            found += contents(child) * child.copies
        else:
            found.append(child)
    return found


def family(label: str) -> str:
    """Returns "Conv" for "Conv 3×3, 64"."""
    return re.sub(r" [-\d].*", "", label)


def path_range(paths: Sequence[str], within: str) -> str:
    """Returns a range such as "h.0–11" for the paths, relative to the module `within`."""
    first, last = shortened(paths[0], within), shortened(paths[-1], within)
    if font_metrics.width(first) > 110:
        first, last = first.rpartition(".")[2], last.rpartition(".")[2]
    if first == last:
        return f"[{first}]" if first.isdigit() else first  # a bare number would read as a size
    shared = os.path.commonprefix([first, last]).rstrip("0123456789")
    return (
        f"{first}–{last[len(shared) :]}" if last[len(shared) :].isdigit() else f"{first} – {last}"
    )


def shortened(path: str, within: str) -> str:
    """Returns the path relative to `within`. A bare index keeps its list's name."""
    if not within or not path.startswith(within + "."):
        return path
    rest = path[len(within) + 1 :]
    outer, _, last = within.rpartition(".")
    return shortened(path, outer) if rest[:1].isdigit() and not last.isdigit() else rest


def weight_lines(names: Sequence[str], within: str) -> list[str]:
    """Returns at most two lines such as "fc.weight, bias", one for each module's weights."""
    names = [name for name in names if not name.endswith(_STATISTICS)]
    by_module: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: "weight" not in name.rpartition(".")[2]):
        by_module.setdefault(name.rpartition(".")[0], []).append(name)
    lines: list[str] = []
    left = len(names)
    for first, *others in list(by_module.values())[:2]:
        line = shortened(first, within)
        if lines and (font_metrics.width(line) > _CAPTION_WIDTH or len(names) > 4):
            break
        left -= 1
        for name in others:
            longer = f"{line}, {name.rpartition('.')[2]}"
            if font_metrics.width(longer) > _CAPTION_WIDTH - 20:
                break
            line, left = longer, left - 1
        lines.append(line)
    if left:
        lines[-1] += f" +{left}"
    return lines
