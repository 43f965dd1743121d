"""What operands and results are called in a kernel."""

import itertools
import keyword
import re
from collections.abc import Collection, Sequence

ARGUMENT = "arg_"  # starts each operand of a user's formula, and no name of the library's

# The options of a job, and what else a kernel's argument or cursor has.
_RESERVED = re.compile(
    r"(out|result)\d*|mask|mask_index|bias|lengths|causal|offsets|temperature|seed|counter|table|index|count|kept"
    r"|key|offset|threshold|scale|ignore_index|rows?|columns?|(row_)?sizes|phases?|steps|parts"
    r"|teams|totals|tallies|longest|pieces|lag|scratch|zeroed|borders|sets|heads|stretch|sequences|job|across|(first|second)_source|origin|inside|live"
)


def unused(name: str, taken: Collection[str]) -> str:
    """The name, with a number if it is taken."""
    numbered = (f"{name}{'_' * name[-1].isdigit()}{n}" for n in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def identifier(text: str) -> str:
    """Any text as a name that is safe in source, and as the field of a named tuple."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII).lstrip("_0123456789")[:40] or "value"
    return name + "_" * keyword.iskeyword(name)


def operand_name(text: str, taken: Collection[str]) -> str:
    name = identifier(text)
    return unused(name + "_" * bool(_RESERVED.fullmatch(name)), taken)


def argument_name(parameter: str, taken: Collection[str]) -> str:
    """The operand for a parameter of a user's formula, whatever that is called."""
    return unused(ARGUMENT + identifier(parameter), taken)


def result_names(per_element: Sequence[bool]) -> list[str]:
    """Rows are `out`, `out2` and so on, and numbers `result`, `result2` and so on."""
    names: list[str] = []
    for is_row in per_element:
        names.append(unused("out" if is_row else "result", names))
    return names
