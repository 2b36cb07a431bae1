"""Python functions to complete, as a signature and a docstring, for scripts/default_prompts.py. All are model-written.

A task is a chain of steps. A step has words for the name and for the docstring, and code that makes the examples.
"""

import random
import re
import textwrap
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

# ruff: noqa: SIM905


class Step(NamedTuple):
    name: str
    words: str  # `{}` is what came before, and `{k}` is the function's second argument
    run: Callable[[Any, int], Any]
    returns: str = ""


NUMBER_STEPS = (
    Step("large", "{} that are greater than {k}", lambda xs, k: [x for x in xs if x > k]),
    Step("small", "{} that are at most {k}", lambda xs, k: [x for x in xs if x <= k]),
    Step("multiples", "{} that are divisible by {k}", lambda xs, k: [x for x in xs if x % k == 0]),
    Step("negative", "{} that are below zero", lambda xs, k: [x for x in xs if x < 0]),
    Step("nonzero", "{} that are not zero", lambda xs, k: [x for x in xs if x]),
    Step("two_digit", "{} that have exactly two digits", lambda xs, k: [x for x in xs if 9 < abs(x) < 100]),
    Step("repeated", "{} that occur more than once", lambda xs, k: [x for x in xs if xs.count(x) > 1]),
    Step("even", "{} that are even", lambda xs, k: [x for x in xs if x % 2 == 0]),
    Step("last", "the last {k} of {}", lambda xs, k: xs[-k:]),
    Step("inner", "{}, leaving out the first and the last", lambda xs, k: xs[1:-1]),
    Step("scaled", "{}, each multiplied by {k}", lambda xs, k: [x * k for x in xs]),
    Step("cubed", "the cubes of {}", lambda xs, k: [x**3 for x in xs]),
    Step("absolute", "the absolute values of {}", lambda xs, k: [abs(x) for x in xs]),
    Step("remainders", "the remainders of {} after division by {k}", lambda xs, k: [x % k for x in xs]),
    Step("gaps", "the differences between neighbors among {}", lambda xs, k: [b - a for a, b in pairwise(xs)]),
    Step("running", "the running totals of {}", lambda xs, k: list(accumulate(xs))),
    Step("capped", "{}, with anything above {k} replaced by {k}", lambda xs, k: [min(x, k) for x in xs]),
    Step("rotated", "{}, rotated left by {k} positions", lambda xs, k: xs[k:] + xs[:k]),
)
NUMBER_ENDS = (
    Step("total", "the sum of {}", lambda xs, k: sum(xs), "int"),
    Step("max", "the largest of {}, or None if there is none", lambda xs, k: max(xs, default=None), "Optional[int]"),
    Step("min", "the smallest of {}, or -1 if there is none", lambda xs, k: min(xs, default=-1), "int"),
    Step(
        "mean", "the average of {}, rounded to two decimals", lambda xs, k: round(sum(xs) / (len(xs) or 1), 2), "float"
    ),
    Step("bounds", "a tuple of the first and the last of {}", lambda xs, k: (*xs[:1], *xs[-1:]), "Tuple[int, int]"),
    Step("is_rising", "True if {} never decrease, and False otherwise", lambda xs, k: xs == sorted(xs), "bool"),
    Step("hex", "{} as hexadecimal strings", lambda xs, k: [hex(x) for x in xs], "List[str]"),
    Step("format", "a string of {}, separated by commas", lambda xs, k: ",".join(map(str, xs)), "str"),
)
WORD_STEPS = (
    Step("long", "{} that have more than {k} characters", lambda ws, k: [w for w in ws if len(w) > k]),
    Step("short", "{} that are shorter than {k} letters", lambda ws, k: [w for w in ws if len(w) < k]),
    Step("capitalized", "{} that start with a capital letter", lambda ws, k: [w for w in ws if w[:1].isupper()]),
    Step("plural", "{} that end with the letter 's'", lambda ws, k: [w for w in ws if w.endswith("s")]),
    Step("alphabetic", "{} that contain only letters", lambda ws, k: [w for w in ws if w.isalpha()]),
    Step("plain", "{} in which no character is repeated", lambda ws, k: [w for w in ws if len(set(w)) == len(w)]),
    Step("upper", "{}, converted to uppercase", lambda ws, k: [w.upper() for w in ws]),
    Step("mirrored", "{}, each written backwards", lambda ws, k: [w[::-1] for w in ws]),
    Step("trimmed", "the first {k} characters of each of {}", lambda ws, k: [w[:k] for w in ws]),
    Step("padded", "{}, padded with dots to a width of {k}", lambda ws, k: [w.ljust(k, ".") for w in ws]),
    Step("bare", "{} with their digits removed", lambda ws, k: [re.sub(r"\d", "", w) for w in ws]),
    Step("bracketed", "{}, each wrapped in square brackets", lambda ws, k: [f"[{w}]" for w in ws]),
)
WORD_ENDS = (
    Step("join", "one string made of {}, joined by hyphens", lambda ws, k: "-".join(ws), "str"),
    Step("initials", "the first letters of {}, as a string", lambda ws, k: "".join(w[:1] for w in ws), "str"),
    Step(
        "lengths", "a dictionary that maps {} to their lengths", lambda ws, k: {w: len(w) for w in ws}, "Dict[str, int]"
    ),
    Step("first", "the alphabetically first of {}, or an empty string", lambda ws, k: min(ws, default=""), "str"),
    Step("size", "the total number of characters in {}", lambda ws, k: sum(map(len, ws)), "int"),
)
ENDS = (
    Step("get", "a list of {}", lambda xs, k: xs, "list"),
    Step("count", "the number of {}", lambda xs, k: len(xs), "int"),
    Step("sort", "{}, sorted in descending order", lambda xs, k: sorted(xs, reverse=True), "list"),
    Step("has", "True if there are any of {}, otherwise False", lambda xs, k: bool(xs), "bool"),
    Step(
        "check",
        '"YES" if there are at least {k} of {}, and "NO" if not',
        lambda xs, k: ("NO", "YES")[len(xs) >= k],
        "str",
    ),
    Step("split", "{} in groups of {k}", lambda xs, k: [xs[i : i + k] for i in range(0, len(xs), k)], "List[list]"),
)
WORDS = (
    "apple River stones a cat42 Hello world dogs x1 level Python trees sun Blue noon keys abc data Mars 2024".split()
)


class Source(NamedTuple):
    """The function's first argument, and the items that it stands for."""

    names: str
    kind: str
    given: str
    items: str
    make: Callable[[random.Random], Any]
    read: Callable[[Any], list[Any]] = list


def _numbers(rng: random.Random) -> list[int]:
    low, high = rng.choice(((1, 9), (0, 30), (-9, 12), (-20, 120)))
    return [rng.randint(low, high) for _ in range(rng.randint(0, 7))]


def _words(rng: random.Random) -> list[str]:
    return rng.choices(WORDS, k=rng.randint(0, 5))


NUMBER_SOURCES = (
    Source("numbers nums arr lst values l xs", "List[int]", "a list of integers", "the numbers", _numbers),
    Source("scores prices readings weights data", "list", "an array of whole numbers", "the elements", _numbers),
    Source(
        "n num x",
        "int",
        "a positive integer",
        "its digits",
        lambda r: r.randint(1, 99999),
        lambda n: [*map(int, str(n))],
    ),
    Source(
        "n end",
        "int",
        "an integer",
        "the integers from 1 to it",
        lambda r: r.randint(1, 9),
        lambda n: [*range(1, n + 1)],
    ),
    Source(
        "grid matrix rows",
        "List[List[int]]",
        "a two-dimensional list",
        "the values in its cells",
        lambda rng: [[rng.randint(0, 12) for _ in range(3)] for _ in range(2)],
        lambda rows: [x for row in rows for x in row],
    ),
)
WORD_SOURCES = (
    Source("words strings names lst items", "List[str]", "a list of strings", "the strings", _words),
    Source(
        "s text sentence string txt", "str", "a string of words", "the words", lambda r: " ".join(_words(r)), str.split
    ),
    Source("s line code", "str", "a string", "its characters", lambda rng: "".join(rng.choices(WORDS, k=2))),
    Source("d table stock", "dict", "a dictionary", "its keys", lambda r: {w: r.randint(0, 9) for w in _words(r)}),
)
OPENINGS = (
    "Given {given}, return {result}.",
    "Return {result}. The argument {name} is {given}.",
    "You are given {given} {name}. You need to return {result}.",
    "Write a function which is passed {given}, and returns {result}.",
    "This function receives {given}. It should return {result}.",
    "Implement {function}, which accepts {given} as input and computes {result}.",
    "For {given} '{name}', find {result}.",
)
EXAMPLES = (
    (">>> {call}\n{value}", ("", "", "\n", "Examples:\n")),
    (">>> {call}\n{value}", ("", "\n")),
    ("{call} == {value}", ("For example:\n", "\nExamples:\n", "\nExample:\n")),
    ("{call} => {value}", ("Examples\n", "\nFor example:\n")),
    ("{call} -> {value}", ("Example:\n", "\nExamples:\n")),
    ("{call}  # returns {value}", ("\nExamples:\n", "\n")),
    ("Input: {inputs}\nOutput: {value}\n", ("\nExample:\n", "\n")),
    ("For {inputs}, the result is {value}.", ("\nExamples:\n", "\n")),
)


def composed_function(rng: random.Random, expand: Callable[[str], str]) -> str:
    sources, steps, ends = rng.choice(
        ((NUMBER_SOURCES, NUMBER_STEPS, NUMBER_ENDS), (WORD_SOURCES, WORD_STEPS, WORD_ENDS))
    )
    source, end = rng.choice(sources), rng.choice(ends + ENDS)
    chain = [*rng.sample(steps, rng.choice((0, 1, 1, 1, 1, 2, 2))), end]
    name, second = rng.choice(source.names.split()), rng.choice(("k", "k", "m", "limit", "size", "t"))
    words = [end.name, *(step.name for step in chain[:-1])]
    if len(chain) < 2 or rng.random() < 0.5:
        words.append(name)
    function = "_".join(words)
    result = source.items
    for step in chain:
        result = step.words.format(result, k=second)
    parameters = {name: source.kind} | ({second: "int"} if any("{k}" in step.words for step in chain) else {})

    text = rng.choice(OPENINGS).format(given=source.given, result=result, name=name, function=function)
    story = expand("<code_story> " if rng.random() < 0.2 else "")
    text = story + text + expand(" <code_note>" * rng.choice((0, 0, 1, 2)))
    pattern, headings = rng.choice(EXAMPLES)
    examples = []
    for _ in range(rng.choice((1, 2, 2, 3, 3, 4))):
        arguments = source.make(rng), rng.randint(2, 6)
        value = source.read(arguments[0])
        for step in chain:
            value = step.run(value, arguments[1])
        shown = dict(zip(parameters, map(repr, arguments), strict=False))
        inputs = ", ".join(f"{key} = {argument}" for key, argument in shown.items())
        examples.append(
            pattern.format(call=f"{function}({', '.join(shown.values())})", inputs=inputs, value=repr(value))
        )
    notes = expand("\n\nConstraints:\n* <code_note>\n* <code_note>" if rng.random() < 0.12 else "")
    signature = f"{function}({', '.join(parameters)})"
    if rng.random() < 0.4:
        signature = f"{function}({', '.join(f'{key}: {kind}' for key, kind in parameters.items())}) -> {end.returns}"
    return _stub(rng, signature, text, rng.choice(headings) + "\n".join(examples) + notes)


_TASK = re.compile(r"\b(?:function|method|program|script)(?: in [\w+#]+)? (?:that|to|which) (?:will |can )?([^\n]+)")
_FOREIGN = re.compile(r"SQL|HTML|CSS|shell|[Bb]ash|React|DOM|button|[Ww]eb")
_FILLER = set(
    "a an the of in and or to given as is it its if for from with that by takes take accepts receives input returns "
    "return whether two all list string array integer integers".split()
)
_PARAMETERS = {
    r"two (?:numbers|integers)": "a: int, b: int",
    r"two strings": "s1: str, s2: str",
    r"two (?:\w+ )?(?:lists|arrays)": "first: list, second: list",
    r"(?:list|array) of (?:strings|words)": "words: List[str]",
    r"list|array": "items: list",
    r"string|text|sentence|word": "text: str",
    r"number|integer": "n: int",
    r"file": "path: str",
    r"": "data",
}


def described_task(prompt: str) -> str | None:
    """Returns what a prompt of the form "Write a function that ..." asks for, if Python can do it."""
    found = _TASK.search(prompt)
    return (
        found[1].replace("?", ".")
        if found and not _FOREIGN.search(prompt) and set(re.findall("[a-z]+", found[1])) - _FILLER
        else None
    )


def described_function(rng: random.Random, task: str, expand: Callable[[str], str]) -> str:
    words = [word for word in re.findall("[a-z]+", task) if word not in _FILLER]
    function = "_".join(
        words[at] for at in sorted(rng.sample(range(len(words[:5])), min(len(words), rng.randint(1, 3))))
    )
    parameters = next(own for pattern, own in _PARAMETERS.items() if re.search(pattern, task))
    if rng.random() < 0.6:
        parameters = re.sub(r": [^,]+", "", parameters)
    opening = rng.choice(("", "", "Write a function which ", "Create a function which ", "Task: code that "))
    text = opening + task if opening else task[0].upper() + task[1:]
    return _stub(rng, f"{function}({parameters})", text + expand(" <code_note>" * rng.choice((0, 1))), "")


def _stub(rng: random.Random, signature: str, text: str, examples: str) -> str:
    types = [name for name in ("Dict", "List", "Optional", "Tuple") if f"{name}[" in signature]
    head = f"from typing import {', '.join(types)}\n\n\n" if types else rng.choice(("", "\n", "\n", "\n\n"))
    body = textwrap.indent(
        f"{textwrap.fill(text, rng.choice((70, 80, 100, 200)))}\n{examples}".strip(), "    "
    ).lstrip()
    quotes, start = rng.choice(('"""',) * 9 + ("'''",)), rng.choice(("", " ", "\n    "))
    return f"{head}def {signature}:\n    {quotes}{start}{body}\n    {quotes}\n"
