"""One spelling for each class and domain."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from fastdg._shared._errors import InputError
from fastdg.data.dataset import Name

ONE_DOMAIN = "all"  # the name of the domain, where the data gives none
MANY = 8  # rows with one spelling
MISSING = re.compile(r"#N/A|N/A|NaN|NULL|<NA>|#(REF|VALUE|NUM|DIV/0)!|#NAME\?|nan|\?|[Nn]/[Aa]")


def folded(name: str) -> str:
    """Case, and macOS's way of writing accents, do not make another name."""
    return unicodedata.normalize("NFC", name).casefold()


def joined(
    kind: str,
    names: Sequence[str],
    notes: list[str],
    renames: Mapping[str, str] | None = None,
    apart: Collection[str] = (),
) -> list[str]:
    """`names`, renamed and with one spelling of each but those kept `apart`. What that changed is added to `notes`."""
    distinct, wanted = sorted(set(names)), {folded(old): new for old, new in (renames or {}).items()}
    if unknown := wanted.keys() - set(map(folded, distinct)):
        raise InputError(f"the class map names {min(unknown)!r}, but the classes are {', '.join(distinct[:30])}")
    renamed = {name: wanted.get(folded(name), name) for name in distinct}
    renamed |= {name: (renames or {}).get(name, name) for name in apart}
    if lost := [name for name in renamed.values() if not name.strip() or MISSING.fullmatch(name)]:
        raise InputError(f"a {kind} is named {lost[0]!r}, which marks a missing value; rename it or remove its samples")
    by_length = sorted(renamed.values(), key=lambda name: (-len(name) * (whole_number(name) is not None), name))
    spelling = {_identity(name): name for name in [*by_length, *wanted.values()]}
    final = {name: new if name in apart else spelling[_identity(new)] for name, new in renamed.items()}
    if "NA" in final.values():
        notes.append(f"'NA' is read as the name of a {kind}, and not as a gap")
    notes += [f"{old!r} is read as the {kind} {new!r}" for old, new in final.items() if old != new]
    alike: dict[str, str] = {}
    for name in sorted(set(final.values())):
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))
        if letters and not letters.isdigit() and alike.setdefault(letters, name) != name:
            notes.append(f"{alike[letters]!r} and {name!r} look alike, but each is a {kind} of its own")
    return [final[name] for name in names]


def rival_spellings(names: Iterable[str], domains: Iterable[object]) -> list[list[str]]:
    """Those that differ only in case, and that one domain uses side by side too often for a slip, as CO and Co."""
    uses = defaultdict[tuple[object, str], dict[str, int]](dict)
    for (domain, name), count in Counter(zip(domains, names, strict=True)).items():
        uses[domain, folded(name)][name] = count
    often = (
        sorted(name for name, count in counts.items() if count >= max(MANY, sum(counts.values()) / 10))
        for counts in uses.values()
    )
    return [some for some in often if len({unicodedata.normalize("NFC", name) for name in some}) > 1]


def _identity(name: str) -> str | int:
    """007 is 7, as a spreadsheet has it."""
    return folded(name) if (number := whole_number(name)) is None else number


def whole_number(text: str) -> int | None:
    """A spreadsheet may have written 3 as 3.0, 3,00 or 3.00E+00."""
    if match := re.fullmatch(r"([+-]?\d{1,18})([.,]0{1,2})?", text):
        return int(match[1])
    scientific = re.fullmatch(r"[+-]?\d\.\d+[eE]\+0\d", text) and float(text).is_integer()
    return int(float(text)) if scientific else None


def as_numbers(names: Sequence[str]) -> Sequence[Name]:
    """Integers if all are."""
    numbers = {name: number for name in set(names) if (number := whole_number(name)) is not None}
    return [numbers[name] for name in names] if numbers.keys() >= set(names) else names


def as_classes(names: Sequence[str]) -> Sequence[Name]:
    """Codes such as 007 and +1 keep their spelling, since `predict` answers with it."""
    return names if any(re.match(r"\+|-?0\d", name) for name in set(names)) else as_numbers(names)
