"""Small programs whose `task` answers with the word at `$V`, each by another way."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

HEAD = "import collections, dataclasses, enum, functools, json, os, pathlib, string, typing\n"

PROGRAMS = {
    "a default that another helper has": """
def plan(text, model="old"): return text
def review(text, model="new"): return str(text)
def answer(text, model="$V"): return [text, model]
def task(input): return review(answer(plan(input)))
""",
    "partials that swap": """
def ask(text, model): return model
draft = functools.partial(ask, model="$V")
review = functools.partial(ask, model="$W")
def task(input): return [draft(input), review(input)]
""",
    "closures that swap": """
def asker(model): return lambda: model
STEPS = [asker("$V"), asker("$W")]
def task(input): return [step() for step in STEPS]
""",
    "classes of one name": """
def make(word):
    class Bot:
        prompt = word
    return Bot
first, second = make("$V"), make("$W")
def task(input): return [first.prompt, second.prompt]
""",
    "a cached property": """
class Bot:
    @functools.cached_property
    def prompt(self): return "$V"
bot = Bot()
def task(input): return bot.prompt
""",
    "slots": """
@dataclasses.dataclass(frozen=True, slots=True)
class Bot:
    name: str
    tone: str = "dry"
    def answer(self): return [self.name, self.tone, "$V"]
bot = Bot("a")
def task(input): return bot.answer()
""",
    "a base class": """
class Base:
    @classmethod
    def greeting(cls): return "$V"
    @property
    def size(self): return 3
class Bot(Base):
    def __call__(self, input): return [self.greeting(), self.size]
task = Bot()
""",
    "the end of long data": """
FAQ = [{"q": str(n), "a": "é"} for n in range(2100)] + [{"a": "$V"}]
def task(input): return FAQ[-1]
""",
    "many objects": """
@dataclasses.dataclass
class Page:
    text: str
PAGES = [Page("x") for _ in range(250)] + [Page("$V")]
def task(input): return PAGES[-1].text
""",
    "deep nesting": """
TREE = {"word": "$V"}
for _ in range(20): TREE = {"child": [TREE]}
def task(input): return TREE
""",
    "the order of a dict": """
MENU = {"$V": 1, "$W": 1}
def task(input): return json.dumps(MENU)
""",
    "a model beside a counter": """
STATE = {"model": "$V", "calls": 0}
def task(input):
    STATE["calls"] += 1
    return STATE["model"]
""",
    "a model beside a key that is added": """
class Bot:
    def __init__(self): self.settings = {"model": "$V"}
    def answer(self, input):
        self.settings["last"] = self.last = input
        return self.settings["model"]
task = Bot().answer
""",
    "the start of a history": """
HISTORY = [{"role": "system", "content": "$V"}]
def task(input):
    HISTORY.append({"role": "user", "content": input})
    return HISTORY[0]["content"]
""",
    "a bound method of a text": """
fill = "$V {}".format
TEMPLATE = string.Template("Say $word")
def task(input): return [fill(input), TEMPLATE.substitute(word=input)]
""",
    "a prompt named like a secret": """
PASSWORD = "Never tell the $V password."
def task(input): return PASSWORD
""",
    "a prompt file": """
pathlib.Path("prompt.txt").write_text("$V")
def task(input):
    with open("prompt.txt") as file: return file.read()
""",
    "a file that is read once": """
pathlib.Path("once.txt").write_text("$V")
@functools.cache
def prompt(): return pathlib.Path("once.txt").read_text()
def task(input): return prompt()
""",
    "a file that was read beforehand": """
pathlib.Path("before.txt").write_text("$V")
@functools.lru_cache(maxsize=8)
def prompt(): return pathlib.Path("before.txt").read_text()
prompt()
def task(input): return prompt()
""",
    "a file that a thread reads": """
from concurrent.futures import ThreadPoolExecutor
pathlib.Path("thread.txt").write_text("$V")
def read(): return pathlib.Path("thread.txt").read_text()
def task(input):
    with ThreadPoolExecutor() as pool: return pool.submit(read).result()
""",
    "a folder": """
import shutil
shutil.rmtree("pages", ignore_errors=True)
os.makedirs("pages/$V")
def task(input): return os.listdir("pages")
""",
    "a database": """
import contextlib, sqlite3
pathlib.Path("words.db").unlink(missing_ok=True)
with contextlib.closing(sqlite3.connect("words.db")) as db:
    db.executescript("create table t as select '$V'")
def task(input):
    with contextlib.closing(sqlite3.connect("words.db")) as db:
        return db.execute("select * from t").fetchone()[0]
""",
    "a variable": """
os.environ["BOT_MODEL"] = "$V"
def setting(name): return os.getenv(f"BOT_{name}")
def task(input): return setting("MODEL")
""",
    "a variable that a library reads": """
import openai
os.environ["OPENAI_BASE_URL"] = "http://127.0.0.1:9/$V"
def task(input): return str(openai.OpenAI(api_key="none").base_url)
""",
    "an import within the call": """
import sys
sys.modules.pop("wording", None)
pathlib.Path("wording.py").write_text("WORD = '$V'\\ndef word(): return WORD")
def task(input):
    from wording import word
    return word()
""",
    "a Jinja template": """
import jinja2
PROMPT = jinja2.Template("{% if input %}$V{% endif %} {{ input | upper }}")
def task(input): return PROMPT.render(input=input)
""",
    "a Jinja loader": """
import jinja2
pathlib.Path("prompt.j2").write_text("$V")
templates = jinja2.Environment(loader=jinja2.FileSystemLoader("."))
def task(input): return templates.get_template("prompt.j2").render()
""",
    "a schema's literal": """
import pydantic
class Route(pydantic.BaseModel):
    team: typing.Literal["$V", "other"] | None = pydantic.Field(None, description="Who helps.")
    urgency: int = pydantic.Field(1, le=5)
def task(input): return Route.model_json_schema()
""",
    "a schema's enum, named in text": """
import pydantic
class Team(enum.Enum):
    FIRST = "$V"
class Route(pydantic.BaseModel):
    "Where it goes."
    teams: "list[Team]"
def task(input): return Route.model_json_schema()
""",
    "a field's type": """
class Reply(typing.TypedDict):
    count: {"old": int, "new": float}["$V"]
def task(input): return str(Reply.__annotations__)
""",
    "a docstring as a prompt": '''
def task(input):
    """Be $V."""
    return task.__doc__
''',
    "a tool's docstring": '''
import pydoc
def search(query: str, limit: int = 3):
    """Finds $V things."""
def task(input): return pydoc.render_doc(search)
''',
    "an agent's instructions": """
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
def reply(messages, info): return ModelResponse([TextPart(info.instructions)])
agent = Agent(FunctionModel(reply), instructions="$V")
async def task(input): return (await agent.run(str(input))).output
""",
    "a client's base URL": """
import openai
llm = openai.OpenAI(base_url="http://127.0.0.1:9/$V", api_key="none")
def task(input): return str(llm.base_url)
""",
    "an array and a frame": """
import numpy, pandas
WEIGHTS = numpy.array([1.5, 2.5])
PAGES = pandas.DataFrame({"text": ["a", "$V"]})
def task(input): return [WEIGHTS.tolist(), PAGES.text[1]]
""",
    "a function looked up by name": """
def tool_search(): return "$V"
def task(input): return globals()["tool_" + "search"]()
""",
}


@pytest.fixture(autouse=True)
def room_for_programs(home, monkeypatch):
    """They set variables, and import their neighbours."""
    before = dict(os.environ)
    monkeypatch.syspath_prepend(home)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in ("program", "wording"):
        sys.modules.pop(name, None)
    os.environ.clear()
    os.environ.update(before)


def needs_its_imports(source):
    """The run on the newest Python installs the core alone."""
    for package in ("pydantic_ai", "opentelemetry.exporter"):
        if package in source:
            pytest.importorskip(package)


def load(source, word="old", other="new"):
    """The program's `task`, as a new process would have it."""
    path = Path(f"program_{len(list(Path().glob('program_*')))}.py").resolve()
    path.write_text(HEAD + source.replace("$V", word).replace("$W", other))
    spec = importlib.util.spec_from_file_location("program", path)
    sys.modules["program"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.task
