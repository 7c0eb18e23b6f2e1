import ast
import importlib
import itertools
import linecache
import os
import random
import subprocess
import sys
import textwrap
import types

import pytest

from lazybridge_worker.tracking.fingerprint import fingerprint

HEADER = """\
import collections, dataclasses, datetime, decimal, enum, functools, operator, os, pathlib, re, string, typing
import pydantic
"""
numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports text as a new module of the user's project."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source, with_source=True):
        name, source = f"project_{next(numbers)}", HEADER + textwrap.dedent(source)
        if not with_source:
            module = types.ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(source, "<stdin>", "exec"), vars(module))
            return module
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return load


either_way = pytest.mark.parametrize("with_source", [True, False], ids=["source", "bytecode"])

# Each program has one `@@`, which stands for 1 and then for 2.
COUNTS = {
    "body": "def stage(x): return x + @@",
    "second lambda on a line": "other, stage = (lambda x: x + 1), (lambda x: x + @@)",
    "lambda in a lambda": "stage = (lambda: lambda x: x + @@)()",
    "helper's constant": "N = @@\ndef helper(): return N\ndef stage(x): return [helper() for _ in x]",
    "mutual recursion": "def a(x): return stage(x) + @@\ndef stage(x): return a(x)",
    "closure": "def make(n): return lambda x: x + n\nstage = make(@@)",
    "default": "N = @@\ndef stage(x, n=N): return n",
    "keyword default": "def stage(x, *, n=@@): return n",
    "partial": "stage = functools.partial(round, ndigits=@@)",
    "lru_cache": "@functools.lru_cache\ndef stage(x): return @@",
    "singledispatch": "@functools.singledispatch\ndef stage(x): ...\n@stage.register(int)\ndef _(x): return @@",
    "decorator's argument": """
        def times(n):
            return lambda f: functools.wraps(f)(lambda x: f(x) * n)
        @times(@@)
        def stage(x): return x""",
    "bound method": """
        class A:
            def __init__(self, n): self.n = n
            def set(self, n): self.n = n
            def go(self, x): return self.n
        stage = A(@@).go""",
    "inherited method": "class A:\n def __call__(self, x): return @@\nclass B(A): pass\nstage = B()",
    "property": "class A:\n @property\n def n(self): return @@\na = A()\ndef stage(x): return a.n",
    "slots": "@dataclasses.dataclass(slots=True)\nclass A: n: int\nstage = A(@@)",
    "default factory": "@dataclasses.dataclass\nclass stage: n: int = dataclasses.field(default_factory=lambda: @@)",
    "named tuple": "class A(typing.NamedTuple): n: int = 0\nstage = A(@@)",
    "model's limit": "class stage(pydantic.BaseModel): n: int = pydantic.Field(gt=@@)",
    "model's pattern": "class stage(pydantic.BaseModel): n: str = pydantic.Field(pattern='@@')",
    "nested model": "class A(pydantic.BaseModel): n: int = @@\nclass stage(pydantic.BaseModel): a: list[A] | None",
    "model instance": "class A(pydantic.BaseModel): n: int\nstage = A(n=@@)",
    "validator": """
        class stage(pydantic.BaseModel):
            n: int
            @pydantic.field_validator("n")
            @classmethod
            def check(cls, n): return n + @@""",
    "validator's field": """
        class stage(pydantic.BaseModel):
            n1: int
            n2: int
            @pydantic.field_validator("n@@")
            @classmethod
            def check(cls, n): return n""",
    "annotated validator": """
        class stage(pydantic.BaseModel):
            n: typing.Annotated[int, pydantic.AfterValidator(lambda n: n + @@)]""",
    "postponed annotation": "class A(pydantic.BaseModel): n: int = @@\ndef stage(x: 'list[A]'): return x",
    "builtin": "stage = [0, str.strip, str.upper][@@]",
    "builtin's receiver": "stage = '{} @@'.format",
    "itemgetter": "stage = operator.itemgetter(@@)",
    "containers": "stage = ({'a': [lambda: @@]}, {len, abs})",
    "number's type": "stage = [0, 1, 1.0][@@]",
    "order of a dict": "stage = [0, {'a': 1, 'b': 2}, {'b': 2, 'a': 1}][@@]",
    "list that holds itself": "stage = [@@]\nstage.append(stage)",
    "set that its member names": "def a(): return stage, @@\ndef b(): return stage\nstage = {a, b}",
    "enum": "class E(enum.Enum): A = @@\ndef stage(x): return E.A",
    "regex": "R = re.compile('a', [0, re.I, re.M][@@])\ndef stage(x): return R.sub('', x)",
    "path": "stage = pathlib.Path('@@')",
    "date": "stage = datetime.date(2020, 1, @@)",
    "decimal": "stage = decimal.Decimal(@@)",
    "template": "stage = string.Template('$a @@')",
    "huge number and lone surrogate": "stage = 10**5000 + @@, '\\ud800'",
    "copy that is changed": "A = [@@]\ndef stage(x): return A.copy().pop(), A[:].pop()",
    "default that is copied": "def stage(x, a={'n': @@}):\n a = dict(a)\n a['x'] = x\n return a",
    "list that other code changes": "A = [@@]\ndef other(): A.append(0)\ndef stage(x): return A",
    "constant beside state": """
        class A:
            def __init__(self): self.calls, self.n = 0, @@
            def __call__(self, x): self.calls += self.n
        stage = A()""",
    "function with a secret's name": "def hide_password(x): return @@\ndef stage(x): return hide_password(x)",
    "declared fingerprint": "class A: __fingerprint__ = property(lambda a: '@@')\na = A()\nstage = lambda: a.run()",
}
DOES_NOT_COUNT = {
    "comment": "def stage(x):\n # @@\n return x",
    "docstring": "class stage:\n '@@'\n def go(self):\n  '@@'\n  return 0",
    "unrelated code": "N = @@\ndef other(): return N\ndef stage(x): return x",
    "other lambda on the line": "other, stage = (lambda x: x + @@), (lambda x: x + 1)",
    "global with a local's name": "text = @@\ndef stage(row):\n text = row.text\n return text",
    "unread setting": "class C: a, b = 0, @@\ndef stage(x): return C.a",
    "secret": "API_KEY = '@@'\ndef stage(x, password='@@'): return API_KEY",
    "secret in an object": "class A: pass\nstage = A()\nstage.api_key, stage.options = '@@', {'secret': @@}",
    "library's object": "import threading\nT = threading.Thread(name='@@')\ndef stage(x): return T.name",
    "version": "def stage(x): return @@\nstage.__fingerprint__ = 'v1'",
}
STATE = {
    "append": "calls = []\ndef stage(x): calls.append(x)",
    "item": "seen = {}\ndef stage(x): seen[x] = x",
    "counter in a list": "count = [0]\ndef stage(x): count[0] += 1",
    "nested": "groups = collections.defaultdict(list)\ndef stage(x): groups[x].append(x)",
    "global": "n = 0\ndef stage(x):\n global n\n n += 1",
    "global made on first use": "def stage(x):\n global n\n n = x\n return n",
    "nonlocal": "def make():\n n = 0\n def stage(x):\n  nonlocal n\n  n += 1\n return stage\nstage = make()",
    "changed by a helper": "calls = []\ndef note(x): calls.append(x)\ndef stage(x): return len(calls), note(x)",
    "default": "def stage(x, seen=set()): seen.add(x)",
    "partial": "def note(calls, x): calls.append(x)\nstage = functools.partial(note, [])",
    "builtin method": "stage = [].append",
    "function's attribute": "def stage(x): stage.n += 1\nstage.n = 0",
    "class attribute": "class A:\n calls = []\n def __call__(self, x): self.calls.append(x)\nstage = A()",
    "attribute made on first use": "class A:\n def __call__(self, x): self.last = x\nstage = A()",
    "another method": """
        class A:
            def __init__(self): self.__n = 0
            def count(self): self.__n += 1
            def go(self, x): self.count()
        a = A()
        def stage(x): a.go(x)""",
    "cached property": """
        class A:
            @functools.cached_property
            def table(self): return [1]
            def __call__(self, x): return self.table
        stage = A()""",
}


@either_way
@pytest.mark.parametrize("name", COUNTS)
def test_an_edit_that_can_change_the_answer_changes_the_fingerprint(load, name, with_source):
    one, again, two = (fingerprint(load(COUNTS[name].replace("@@", n), with_source).stage) for n in "112")
    assert one == again != two


@either_way
@pytest.mark.parametrize("name", DOES_NOT_COUNT)
def test_other_edits_do_not(load, name, with_source):
    one, two = (fingerprint(load(DOES_NOT_COUNT[name].replace("@@", n), with_source).stage) for n in "12")
    assert one == two


@either_way
@pytest.mark.parametrize("name", STATE)
def test_running_a_stage_leaves_its_fingerprint_alone(load, name, with_source):
    stage = load(STATE[name], with_source).stage
    before = fingerprint(stage)
    stage("a")
    assert fingerprint(stage) == before


def test_state_is_followed_into_arguments_and_base_classes(load):
    stage = load("""
        calls = []
        def note(x, into): into.append(x)
        class A:
            n = 0
            def count(self): self.n += 1
        class B(A):
            def __call__(self, x): super().count(), note(x, into=calls)
        stage = B()""").stage
    before = fingerprint(stage)
    stage("a")
    assert fingerprint(stage) == before


def test_the_environment_does_not_count(load, monkeypatch):
    stage = load("from os import environ\ndef stage(x): return environ['COLOUR'], os.environ['COLOUR']").stage
    before = fingerprint(stage)
    monkeypatch.setenv("COLOUR", "red")
    assert fingerprint(stage) == before


@either_way
@pytest.mark.parametrize(
    "source",
    [
        "import kit.words\ndef stage(): return kit.words.greet()",
        "def stage():\n import kit.words\n return kit.words.greet()",
        "def stage():\n import kit.words as w\n return w.greet()",
        "def stage():\n from kit import words\n return words.greet()",
        "def stage():\n from kit.words import re, greet as hello\n return hello()",
    ],
)
def test_only_what_is_used_of_another_module_counts(load, tmp_path, source, with_source):
    def given(used, unused):
        (tmp_path / "kit").mkdir(exist_ok=True)
        (tmp_path / "kit/words.py").write_text(f"import re\nA, B = {used}, {unused}\ndef greet(): return A")
        try:
            return fingerprint(load(source, with_source).stage)
        finally:
            del sys.modules["kit"], sys.modules["kit.words"]

    assert given(1, 1) == given(1, 2) != given(2, 1)


def test_a_library_imported_inside_a_function_is_not_loaded(load, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    fingerprint(load("def stage():\n import colorsys, not_installed\n return colorsys.ONE_THIRD").stage)
    assert "colorsys" not in sys.modules


@pytest.mark.parametrize("edited", ["def stage(x): return x + 72", "def stage(x: return", ""])
def test_a_file_edited_after_import_is_not_taken_for_the_running_code(load, edited):
    running = load("def stage(x): return x + 71")
    with open(running.__file__, "w") as file:
        file.write(HEADER + edited)
    assert fingerprint(running.stage) == fingerprint(load("def stage(x): return x + 71", with_source=False).stage)


def test_a_comment_added_after_import_changes_nothing(load):
    source = "def stage(x): return x + 73"
    running = load(source)
    with open(running.__file__, "w") as file:
        file.write(f"{HEADER}# A remark.\n{source}")
    assert fingerprint(running.stage) == fingerprint(load(source).stage)


def test_a_notebook_cell_matches_a_file(load, monkeypatch):
    source, namespace = "import json\ndef stage(x): return json.dumps(x)\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(source), None, source.splitlines(True), "<cell 1>"))
    for statement in ast.parse(source).body:  # as IPython does
        exec(compile(ast.Module([statement], []), "<cell 1>", "exec"), namespace)
    assert fingerprint(namespace["stage"]) == fingerprint(load(source).stage)


def test_an_assertion_rewritten_by_pytest_matches_a_plain_one(load):
    def stage(x):
        assert os.path.isabs(x)

    assert fingerprint(stage) == fingerprint(load("def stage(x): assert os.path.isabs(x)").stage)


def test_a_long_line_of_helpers_is_followed_with_one_parse(load, monkeypatch):
    source = "".join(f"def f{n}(x): return f{n + 1}(x)\n" for n in range(1000)) + "def f1000(x): return "
    one, two = load(source + "1"), load(source + "2")
    parsed, parse = [], ast.parse
    monkeypatch.setattr(ast, "parse", lambda text: parsed.append(text) or parse(text))
    assert fingerprint(one.f0) != fingerprint(two.f0)
    assert len(parsed) == 2


def test_random_programs_match_exactly_when_their_reached_code_does(load):
    rng = random.Random(7)

    def written(constants, calls):
        functions = [
            f"def f{n}(x):{rng.choice(['', '  # note'])}\n"
            + rng.choice(["", f"    'Take {rng.random()}.'\n", "\n"])
            + "    return ["
            + rng.choice([", ", ",\n  "]).join([f"C{n}", *(f"f{callee}(x)" for callee in calls[n])])
            + f"]\nC{n} = {constant}\n"
            for n, constant in enumerate(constants)
        ]
        return fingerprint(load("".join(rng.sample(functions, len(functions)))).f0)

    for _ in range(40):
        calls = [rng.sample(range(6), rng.randrange(3)) for _ in range(6)]
        reached = [0]
        for n in reached:
            reached += set(calls[n]) - set(reached)
        edited = rng.randrange(6)
        same = written([0] * 6, calls) == written([int(n == edited) for n in range(6)], calls)
        assert same == (edited not in reached)


GOLDEN_PROGRAM = """
WORDS, HOME = {"a", "b", "c", ("d", 1)}, pathlib.Path("data")
calls = []
class Tone(enum.StrEnum):
    DRY = "dry"
    WARM = "warm"
class Point(typing.NamedTuple):
    x: int = 0
class Row(typing.TypedDict):
    text: typing.Optional[str]
@dataclasses.dataclass(frozen=True)
class Style:
    tones: frozenset[Tone] = frozenset(Tone)
    def __call__(self, text): return f"{text!r:>{len(self.tones)}} {text=}" "!"
class Verdict(pydantic.BaseModel):
    score: typing.Annotated[int, pydantic.Field(ge=0)] = 1
    kind: typing.Literal["a", "b"] | None = None
    @pydantic.field_validator("score")
    @classmethod
    def cap(cls, score): return min(score, 10)
@functools.lru_cache
def clean(text: str, pattern=re.compile(r"\\s+")) -> list[str]:
    calls.append(text)
    return [word for word in pattern.split(text) if word not in WORDS]
async def stage(row: Row, *rest, home: pathlib.Path = HOME):
    import json
    def inner(): return json.dumps(clean(row["text"])), Point(), __name__
    match rest:
        case [first, *_] if first: return inner()
    return Style()(home.name)
if __name__ == "__main__":
    from lazybridge_worker.tracking.fingerprint import fingerprint
    print(*map(fingerprint, (stage, Style(), Verdict, str.strip)))
"""
GOLDEN = "e388e0db16d1c921b0225efa 62965441f811243e360245ea 63ae73c1198a33937125319c 99e0673e06c0e656bdbd7892"


def test_fingerprints_never_drift(load):
    """A change here makes every user pay again for every function stage, and for what follows it."""
    module = load(GOLDEN_PROGRAM)
    assert " ".join(map(fingerprint, (module.stage, module.Style(), module.Verdict, str.strip))) == GOLDEN
    script = subprocess.check_output([sys.executable, module.__file__], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert script.decode().strip() == GOLDEN
