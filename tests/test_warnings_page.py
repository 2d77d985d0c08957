"""The manual explains every warning that the source can give, and quotes none that it cannot.

The page quotes some words of each, as **"these words"**, with "..." where it leaves some out. Messages are
read from the source without running it, by following each back through variables and functions to its text.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "why-not-faster.md"
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.glob("pipehelper/**/*.py")
}

# What gives a warning, and which argument is the message. The exceptions carry a cause that one will quote.
MESSAGE_OF = {"warn": 0, "once": 1, "fallback": 1, "say": 1, "on_doubt": 1, "report": 0}
MESSAGE_OF |= {"CannotSlice": 0, "Differs": 0, "Undecided": 0, "Verdict": 1}
FEWEST_WORDS = 4  # a shorter text only joins other parts of a message, and a shorter quotation fits too many


def name_of(node):
    return getattr(node, "id", getattr(node, "attr", "")).lstrip("_")


def own_text(node):
    """That of a string or an f-string, with "{}" for each value."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts)


def texts_of(node, tree, seen=()):
    """The sentences that this expression may put into a message."""
    match node:
        case ast.Constant():
            return [own_text(node)]
        case ast.JoinedStr(parts):
            values = [part.value for part in parts if isinstance(part, ast.FormattedValue)]
            return [own_text(node), *(text for value in values for text in texts_of(value, tree, seen))]
        case ast.IfExp(_, one, other):
            sources = [one, other]
        case ast.BoolOp(_, sources):
            pass
        case ast.Name() | ast.Call() if (name := name_of(getattr(node, "func", node))) not in seen:
            sources, seen = values_of(name, tree), (*seen, name)
        case _:
            return []
    return [text for source in sources for text in texts_of(source, tree, seen)]


def values_of(name, tree):
    """What the file assigns to this name, or returns from a function of this name."""
    values = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and name in map(name_of, node.targets):
            values.append(node.value)
        elif isinstance(node, ast.FunctionDef) and node.name.lstrip("_") == name:
            values += [each.value for each in ast.walk(node) if isinstance(each, ast.Return)]
    return values


def messages_in(source, path=""):
    tree, found = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (index := MESSAGE_OF.get(name_of(node.func))) is not None:
            found += node.args[index : index + 1]
        elif isinstance(node, ast.Return) and path == "pipehelper/loss/checks.py":  # its caller warns
            found.append(node.value)
    texts = {text for node in found for text in texts_of(node, tree)}
    return sorted(text for text in texts if len(text.replace("{}", "").split()) >= FEWEST_WORDS)


def quotations(page):
    return [" ".join(each.split()) for each in re.findall(r'\*\*"(.+?)"\*\*', page, re.DOTALL)]


def is_in(quotation, text):
    return re.search(".+".join(map(re.escape, quotation.split("..."))), text) is not None


def unexplained(sources, page):
    quoted = [each for each in quotations(page) if len(each.split()) >= FEWEST_WORDS]
    messages = [(path, text) for path, source in sources.items() for text in messages_in(source, path)]
    return [f"{path}: {text}" for path, text in messages if not any(is_in(each, text) for each in quoted)]


def never_said(sources, page):
    nodes = (node for source in sources.values() for node in ast.walk(ast.parse(source)))
    texts = [own_text(node) for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)]
    everything = "\n".join(texts)
    return [each for each in quotations(page) if not is_in(each, everything)]


def test_every_warning_is_explained():
    missing = unexplained(SOURCES, PAGE.read_text("utf-8"))
    assert not missing, "\n".join([f"Quote and explain these in {PAGE.name}:", *missing])


def test_every_quotation_is_in_the_source():
    assert never_said(SOURCES, PAGE.read_text("utf-8")) == []


def test_a_new_warning_and_a_reworded_one_are_noticed():
    source = """
_NEW = "Its weights are far too heavy."
def _cause(late): return _NEW if late else "It has {} layers too few."
warnings.once("topic", f"The step of {name} is slow. {_cause(late)}")
"""
    page = '**"The step of ... is\nslow"**, **"layers too few"** or **"The step is stuck"**'
    assert unexplained({"a.py": source}, page) == [
        "a.py: It has {} layers too few.",  # its quotation is too short
        "a.py: Its weights are far too heavy.",
    ]
    assert never_said({"a.py": source}, page) == ["The step is stuck"]
