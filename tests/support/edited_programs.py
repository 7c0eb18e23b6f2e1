"""Programs with an edit in them. `<<old|new>>` is the edit, and a line `--- NAME` starts another file."""

import importlib
import linecache
import re
import sys
import textwrap
import types
from pathlib import Path

HEADER = """\
import functools, glob, json, os, random, sys
from pathlib import Path
from lazybridge_worker import *
from lazybridge_worker.testing import MockAgent, ScriptedModel, call_tool
def echo(system="", **options):
    return Agent(ScriptedModel(lambda request: f"{request.system}({request.prompt})", system=system), **options)
def using_tool(tool):
    def script(request):
        if request.exchanges:
            return request.exchanges[0].results[0].text
        return call_tool(request.tools[0].name, text=request.prompt)
    return Agent(ScriptedModel(script), **({"mcps": [tool]} if isinstance(tool, list) else {"tools": [tool]}))
rows = ["a", "b"]
"""


def write(program, edited):
    """Returns the source of the program itself. A file whose text is the same is left alone."""
    text = re.sub(r"(?s)<<(.*?)\|(.*?)>>", r"\2" if edited else r"\1", textwrap.dedent(program).strip())
    source, *files = re.split(r"(?m)^--- (\S+)\n", text)
    for name, content in [("program.py", HEADER + source), *zip(files[::2], files[1::2], strict=True)]:
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != content:
            path.write_text(content)
    return HEADER + source


def load(program, edited=False):
    """Runs it as a new process would, and returns its variables. `flow` is by default its `stage`, then a model."""
    source, module, folder = write(program, edited), types.ModuleType("program"), str(Path.cwd())
    for name, loaded in list(sys.modules.items()):
        if str(getattr(loaded, "__dict__", {}).get("__file__")).startswith(folder):
            del sys.modules[name]
    importlib.invalidate_caches()
    linecache.clearcache()
    module.__file__, sys.modules["program"] = f"{folder}/program.py", module
    exec(compile(source, module.__file__, "exec"), vars(module))
    if not hasattr(module, "flow"):
        module.flow = module.Agent.chain(module.stage, module.echo())
    return module


# The edit changes what each of these gives.
STALE = {
    "file that appears": """
        <<Path("stop").unlink(missing_ok=True)|Path("stop").touch()>>
        def stage(t): return f"{t} {os.path.exists('stop')}\"""",
    "file that becomes readable": """
        <<Path("key").unlink(missing_ok=True)|Path("key").touch()>>
        def stage(t): return f"{t} {os.access('key', os.R_OK)}\"""",
    "size of a file, by lstat": """
        def stage(t): return f"{t} {os.lstat('p.txt').st_size}"
        --- p.txt
        <<old|longer>>""",
    "file that a row names, and that goes": """
        <<Path("b.txt").touch()|Path("b.txt").unlink(missing_ok=True)>>
        def stage(t): return f"{t} {Path(f'{t}.txt').is_file()}\"""",
    "file that is read only if it is there": """
        <<pass|Path("extra.txt").write_text("more")>>
        def stage(t): return t + (Path("extra.txt").read_text() if Path("extra.txt").exists() else "")""",
    "size of a file": """
        def stage(t): return f"{t} {os.path.getsize('p.txt')}"
        --- p.txt
        <<old|longer>>""",
    "variable that a function gives a default": """
        <<os.environ.pop("LANG_TO", None)|os.environ["LANG_TO"] = "fr">>
        def stage(t): return t + os.environ.setdefault("LANG_TO", "any language")""",
    "template": """
        from jinja2 import Template
        T = Template("<<Summarise|Translate>>: {{ t }}")
        def stage(t): return T.render(t=t)""",
    "template from a file, read at import": """
        from jinja2 import Template
        T = Template(Path("p.j2").read_text())
        def stage(t): return T.render(t=t)
        --- p.j2
        <<Old|New>> {{ t }}""",
    "template from a loader": """
        import jinja2
        E = jinja2.Environment(loader=jinja2.FileSystemLoader("."))
        def stage(t): return E.get_template("p.j2").render(t=t)
        --- p.j2
        <<Old|New>> {{ t }}""",
    "templates that change places": """
        from jinja2 import Template
        def using(template): return lambda t: template.render(t=t)
        one, two = using(Template("1{{ t }}")), using(Template("2{{ t }}"))
        flow = Pipeline(step("x", fn=<<one|two>>), step("y", fn=<<two|one>>))""",
    "data frame": """
        import pandas
        PRICES = pandas.read_csv("l.csv").set_index("k")
        def stage(t): return f"{t} costs {PRICES.loc[t, 'v']}"
        --- l.csv
        k,v
        a,<<1|100>>
        b,2""",
    "array": """
        import numpy
        WEIGHTS = numpy.array([1.0, <<2|3>>])
        def stage(t): return f"{t} {WEIGHTS.sum()}\"""",
    "parsed settings": """
        import configparser
        C = configparser.ConfigParser()
        C.read("c.ini")
        def stage(t): return C["p"]["tone"] + t
        --- c.ini
        [p]
        tone=<<old|new>>""",
    "live object": """
        import httpx2
        ADDRESS = "http://127.0.0.1/<<v1|v2>>"
        CLIENT = httpx2.Client(base_url=ADDRESS, verify=False)
        def stage(t): return f"{CLIENT.base_url}{t}\"""",
    "live object set up later": """
        import requests
        SESSION = requests.Session()
        SESSION.headers.update({"Accept-Language": "<<fr|de>>"})
        def stage(t): return SESSION.headers["Accept-Language"] + t""",
    "live object loaded from a file": """
        import threading
        INDEX = threading.Timer(0, None, [Path("p.txt").read_text()])
        def stage(t): return INDEX.args[0] + t
        --- p.txt
        <<old|new>>""",
    "variable": """
        os.environ["LANG_TO"] = "<<French|German>>"
        def stage(t): return os.environ["LANG_TO"] + t""",
    "variable that was unset": """
        <<os.environ.pop("LANG_TO", None)|os.environ["LANG_TO"] = "German">>
        def stage(t): return os.getenv("LANG_TO", "") + t""",
    "file": """
        P = Path("p.txt")
        def stage(t): return P.read_text() + t
        --- p.txt
        <<old|new>>""",
    "file that was missing": """
        def stage(t):
            try: return Path("p.txt").read_text() + t
            except OSError: return t
        --- <<other|p>>.txt
        new""",
    "file read in a thread": """
        from concurrent.futures import ThreadPoolExecutor
        def stage(t):
            with ThreadPoolExecutor() as pool:
                return pool.submit(Path("p.txt").read_text).result() + t
        --- p.txt
        <<old|new>>""",
    "file read by an async function": """
        async def stage(t): return Path("p.txt").read_text() + t
        --- p.txt
        <<old|new>>""",
    "file read by another program": """
        import subprocess
        def stage(t): return subprocess.check_output(["cat", "p.txt"], text=True) + t
        --- p.txt
        <<old|new>>""",
    "file that a row names": """
        rows = ["one.txt", "two.txt"]
        def stage(path): return Path(path).read_text()
        --- one.txt
        <<old|new>>
        --- two.txt
        same""",
    "file that two rows name, through a cache": """
        rows = ["one.txt 1", "one.txt 2"]
        @functools.cache
        def text_of(path): return Path(path).read_text()
        def stage(t): return text_of(t.split()[0]) + t
        --- one.txt
        <<old|new>>""",
    "file handed from stage to stage": """
        def save(t):
            Path(f"{t}.out").write_text(Path("p.txt").read_text() + t)
            return f"{t}.out"
        flow = Agent.chain(save, lambda path: Path(path).read_text())
        --- p.txt
        <<old|new>>""",
    "cache that two stages share": """
        @functools.cache
        def tone(): return Path("p.txt").read_text()
        flow = Agent.chain(lambda t: tone() and t, lambda t: tone() + t)
        --- p.txt
        <<old|new>>""",
    "cache in a dict": """
        KEPT = {}
        def tone():
            if not KEPT: KEPT["tone"] = Path("p.txt").read_text()
            return KEPT["tone"]
        flow = Agent.chain(lambda t: tone() and t, lambda t: tone() + t)
        --- p.txt
        <<old|new>>""",
    "cache filled at import": """
        @functools.cache
        def text_of(path): return Path(path).read_text()
        text_of("p.txt")
        def stage(t): return text_of("p.txt") + t
        --- p.txt
        <<old|new>>""",
    "parquet": """
        import pyarrow, pyarrow.parquet as pq
        if not os.path.exists("<<1|2>>.made"):
            Path("<<1|2>>.made").touch()
            pq.write_table(pyarrow.table({"v": [<<1|2>>]}), "l.parquet")
        def stage(t): return f"{pq.read_table('l.parquet')['v'][0]}{t}\"""",
    "csv through pandas": """
        import pandas
        def stage(t): return f"{pandas.read_csv('l.csv').v[0]}{t}"
        --- l.csv
        v
        <<1|2>>""",
    "sqlite": """
        import sqlite3
        if not os.path.exists("<<1|2>>.made"):
            Path("<<1|2>>.made").touch()
            sqlite3.connect("l.db").executescript("DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT '<<1|2>>'")
        def stage(t): return sqlite3.connect("l.db").execute("SELECT * FROM t").fetchone()[0] + t""",
    "sqlite, connected at import": """
        import sqlite3
        DB = sqlite3.connect("l.db", check_same_thread=False)
        if not os.path.exists("<<1|2>>.made"):
            Path("<<1|2>>.made").touch()
            DB.executescript("DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT '<<1|2>>'")
        async def stage(t): return DB.execute("SELECT * FROM t").fetchone()[0] + t""",
    "list of files": """
        def stage(t): return f"{sorted(glob.glob('docs/*.md'))}{t}"
        --- docs/<<one|two>>.md
        text""",
    "guard's list": """
        def check(t): return GuardAction.modify("*") if t in Path("bad.txt").read_text() else GuardAction.allow()
        flow = echo(guard=ContentGuard(check))
        --- bad.txt
        <<zzz|a>>""",
    "judge's list": """
        flow = echo(verify=lambda t: Path("ok.txt").read_text() == "yes", max_verify=1, fallback=echo("other"))
        --- ok.txt
        <<yes|no>>""",
    "router's variable": """
        os.environ["LANG_TO"] = "<<x|y>>"
        branches = {"x": step("x", agent=echo("x")), "y": step("y", agent=echo("y"))}
        flow = Pipeline(step("s", fn=str), step("r", router=lambda _: os.environ["LANG_TO"], branches=branches))""",
    "tool's file": """
        def look(text: str): return Path("p.txt").read_text() + text
        flow = using_tool(look)
        --- p.txt
        <<old|new>>""",
    "file of a tool of an agent inside a function": """
        def look(text: str): return Path("p.txt").read_text() + text
        inner = using_tool(look)
        def stage(t): return inner(t).text()
        --- p.txt
        <<old|new>>""",
    "agent built inside a function": """
        import numpy
        WEIGHTS = numpy.array([<<1|2>>])
        def weigh(t): return f"{WEIGHTS}{t}"
        def stage(t): return Agent(weigh)(t).text()""",
    "engine that a function refers to": """
        ENGINE = LLMEngine("gpt-4o-mini", system="<<old|new>>")
        def stage(t): return ENGINE.system + t""",
    "source": """
        flow = echo(sources=[lambda: Path("p.txt").read_text()])
        --- p.txt
        <<old|new>>""",
    "Store as a source": """
        store = Store(db="n.db")
        store.write("policy", "<<old|new>>")
        flow = echo(sources=[store])""",
    "Store that a function reads and writes": """
        store = Store(db="n.db")
        store.write("policy", "<<old|new>>")
        def stage(t):
            store.write(t, store.read(t, 0) + 1)
            return store.read("policy") + t""",
    "helper defined late": """
        def stage(t): return helper(t)
        flow = Agent.chain(stage, echo())
        def helper(t): return "<<old|new>>" + t""",
    "global set late": """
        LANG = None
        def stage(t): return f"{LANG}:{t}"
        flow = Agent.chain(stage, echo())
        LANG = "<<French|German>>\"""",
    "setting beside a counter": """
        CONFIG = json.loads(Path("c.json").read_text())
        def stage(t):
            CONFIG["n"] += 1
            return CONFIG["tone"] + t
        --- c.json
        {"tone": "<<old|new>>", "n": 0}""",
    "list that the stage adds to": """
        EXAMPLES = ["<<old|new>>"]
        def stage(t):
            EXAMPLES.append(t)
            return EXAMPLES[0] + t""",
    "prose under a secret's name": """
        PROMPTS = {"reset_password": "<<old|new>> reply about resets"}
        def stage(t): return PROMPTS["reset_password"] + t""",
    "prompt file with a secret's name": """
        def stage(t): return Path("reset_password.txt").read_text() + t
        --- reset_password.txt
        Give the <<old|new>> steps for a reset.""",
    "variable with a key's name": """
        os.environ["SORT_KEY"] = "<<name|created_at>>"
        def stage(t): return os.environ["SORT_KEY"] + t""",
    "constant with a key's name": """
        S3_KEY = "prompts/<<v1|v2>>/summary.txt"
        def stage(t): return S3_KEY + t""",
    "template that was loaded before the batch": """
        import jinja2
        TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader("."))
        def stage(t): return TEMPLATES.get_template("p.j2").render(t=t)
        stage("a first try")
        --- p.j2
        <<old|new>> {{ t }}""",
    "SQLAlchemy engine that was used before the batch": """
        import sqlalchemy
        ENGINE = sqlalchemy.create_engine("sqlite:///tones.db")
        def stage(t):
            with ENGINE.connect() as db: return db.exec_driver_sql("SELECT name FROM sqlite_master").scalar() + t
        with ENGINE.begin() as db:
            db.exec_driver_sql("DROP TABLE IF EXISTS <<none|old>>")
            db.exec_driver_sql("CREATE TABLE IF NOT EXISTS <<old|new>> (x)")""",
    "argument of the program": """
        sys.argv = ["program.py", "<<French|German>>"]
        def stage(t): return sys.argv[1] + t""",
    "global that is found by its name": """
        PROMPT_a, PROMPT_b = "<<old|new>>", "other"
        def stage(t): return globals()[f"PROMPT_{t}"]""",
    "variable that a template takes from the whole environment": """
        os.environ["LANG_TO"] = "<<French|German>>"
        def stage(t): return "In {LANG_TO}: ".format(**os.environ) + t""",
    "setting in .env": """
        import dotenv
        def stage(t): return dotenv.dotenv_values(".env")["TONE"] + t
        --- .env
        TONE=<<old|new>>""",
    "file whose temporary copy is removed": """
        import shutil, tempfile
        def stage(t):
            with tempfile.TemporaryDirectory() as folder: return Path(shutil.copy("p.txt", folder)).read_text() + t
        --- p.txt
        <<old|new>>""",
    "cached file that one row names and another does not": """
        rows = ["refund please", "money back"]
        @functools.cache
        def policy(topic): return Path(f"{topic}.txt").read_text()
        def stage(t): return policy("refund") + t
        --- refund.txt
        <<old|new>>""",
    "object that loaded its file before the batch": """
        class Notes:
            def __init__(self, path): self.path, self.text = path, None
            def __call__(self, t):
                if self.text is None: self.text = Path(self.path).read_text()
                return self.text + t
        stage = Notes("p.txt")
        stage("a first try")
        --- p.txt
        <<old|new>>""",
    "cached property that was filled before the batch": """
        class Notes:
            @functools.cached_property
            def text(self): return Path("p.txt").read_text()
        NOTES = Notes()
        def stage(t): return NOTES.text + t
        stage("a first try")
        --- p.txt
        <<old|new>>""",
    "docstring": """
        def stage(t):
            "<<Summarise|Translate>>: {t}"
            return stage.__doc__.format(t=t)""",
    "installed package of the user's": """
        sys.path.insert(0, os.path.abspath("venv/site-packages"))
        from my_prompts import stage
        --- venv/site-packages/my_prompts/__init__.py
        def stage(t): return "<<old|newer>>" + t
        --- venv/site-packages/mine-1.dist-info/RECORD
        my_prompts/__init__.py,,
        --- venv/site-packages/mine-1.dist-info/direct_url.json
        {}""",
    "module imported by name": """
        import importlib
        sys.path.insert(0, os.getcwd())
        def stage(t): return importlib.import_module("tones").TONE + t
        --- tones.py
        TONE = "<<old|newer>>\"""",
    "another function with the same version": """
        @version("1")
        def upper(t): return t.upper()
        @version("1")
        def double(t): return t * 2
        flow = Pipeline(step("prepare", fn=<<upper|double>>), step("m", agent=echo()))""",
    "decorator round a version": """
        def marked(function): return functools.wraps(function)(lambda t: "<<old|new>>" + function(t))
        @marked
        @version("1")
        def stage(t): return t""",
}

# Each gives a random number, so it shows if it runs again. The edit must not make it.
KEPT = {
    "nothing": "def stage(t): return f'{t} {random.random()}'",
    "counters and reporters": """
        import logging, threading, requests, tqdm
        log, bar = logging.getLogger("<<x|y>>"), tqdm.tqdm(total=<<2|3>>, disable=True)
        N, SEEN, lock, session, rng = 0, [], threading.Lock(), requests.Session(), random.Random()
        def stage(t):
            global N
            with lock: N += 1
            SEEN.append(t), log.info(t), bar.update(), session.cookies.set(t, t)
            return f"{rng.random()}\"""",
    "libraries' objects that change with use": """
        import cachetools, numpy, openai, pydantic, sqlalchemy
        rng, cache, adapter = numpy.random.default_rng(), cachetools.LRUCache(9), pydantic.TypeAdapter(int)
        client, database = openai.OpenAI(api_key="<<old|new>>"), sqlalchemy.create_engine("sqlite://")
        log = open("log.txt", "a")
        def stage(t):
            cache[t] = cache.get(t, adapter.validate_json("1")), client.chat.completions, database.url
            print(t, file=log)
            return f"{rng.random()}\"""",
    "data frame that is used": """
        import pandas
        columns = {"k": ["a", None], "c": pandas.Categorical(["x", "y"]), "n": pandas.array([1, None])}
        FRAME = pandas.DataFrame(columns | {"d": pandas.to_datetime(["2020-01-01"] * 2)}).set_index("k")
        def stage(t):
            FRAME.loc["a"], FRAME.to_dict(), FRAME.groupby("c").size(), FRAME.values
            return f"{random.random()}\"""",
    "state that another stage changes": """
        SEEN = []
        flow = Agent.chain(lambda t: SEEN.append(t) or t, lambda t: f"{len(SEEN)} {random.random()}")""",
    "files that it writes": """
        import sqlite3, tempfile
        def stage(t):
            with open("log.txt", "a") as log: log.write(t)
            with sqlite3.connect("log.db") as db: db.execute(f"CREATE TABLE {t} (x)")
            with tempfile.NamedTemporaryFile("w") as scratch: Path(scratch.name).read_text()
            return f"{len(Path('log.txt').read_text())} {os.listdir('.') and random.random()}\"""",
    "files and folders that it makes if they are missing": """
        def check(t): return f"{t} {os.path.exists(f'out/{t}.txt')} {random.random()}"
        def write(t):
            if not os.path.isdir("out"): os.mkdir("out")
            if not (path := Path(f"out/{t[0]}.txt")).exists(): path.write_text(t)
            return f"{t} {random.random()}"
        flow = Agent.chain(check, write)""",
    "file that is only looked for": """
        def stage(t): return f"{os.path.exists('p.txt')} {random.random()}"
        --- p.txt
        <<old|newer>>""",
    "file that is written again with the same text": """
        Path("p.txt").write_text("same")
        def stage(t): return f"{Path('p.txt').read_text()} {random.random()}\"""",
    "file that another stage reads": """
        flow = Agent.chain(lambda t: Path("p.txt").read_text() and t, lambda t: f"{random.random()}")
        --- p.txt
        <<old|new>>""",
    "keys": """
        import httpx2
        os.environ["LANG_TO"] = "postgresql://me:<<old|new>>@host/db"
        os.environ["SEARCH_TOKEN"] = API_KEY = "<<old|new>>-key-0123456789"
        CLIENT = httpx2.Client(headers={"Authorization": "Bearer <<old|new>>"}, verify=False)
        ENGINE = LLMEngine("gpt-4o-mini", api_key=API_KEY)
        def stage(t):
            os.environ["LANG_TO"], os.environ["SEARCH_TOKEN"], API_KEY, CLIENT.headers, ENGINE.model
            return f"{random.random()}\"""",
    "temporary folder": """
        import subprocess, tempfile
        def stage(t):
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run("echo page > 1.txt", shell=True, cwd=folder)
                return f"{[page.read_text() for page in Path(folder).glob('*.txt')]} {random.random()}\"""",
    "key in a file": """
        def stage(t): return f"{Path('openai_api_key.txt').read_text() and random.random()}"
        --- openai_api_key.txt
        sk-<<old|new>>0123456789""",
    "key in .env": """
        import dotenv
        def stage(t): return f"{dotenv.dotenv_values('.env')['TONE']} {random.random()}"
        --- .env
        TONE=calm
        SEARCH_TOKEN=<<old|new>>0123456789""",
    "variable that is only passed on": """
        os.environ["LANG_TO"] = "<<old|new>>"
        def stage(t): return f"{dict(os.environ) and random.random()}\"""",
    "version": """
        @version("1")
        def stage(t): return f"<<old|new>> {Path('p.txt').read_text()} {random.random()}"
        --- p.txt
        <<old|new>>""",
    "helper with a version": """
        @version("1")
        def tone(): return "<<old|new>>" + Path("p.txt").read_text()
        def stage(t): return f"{tone()} {random.random()}"
        --- p.txt
        <<old|new>>""",
    "library's function": """
        sys.path.insert(0, os.path.abspath("venv/site-packages"))
        from some_library import tone
        def stage(t): return f"{tone()} {random.random()}"
        --- venv/site-packages/some_library.py
        def tone(): return "<<old|newer>>"
        --- venv/site-packages/some_library-1.dist-info/RECORD
        some_library.py,,""",
}
