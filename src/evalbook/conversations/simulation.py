"""A whole conversation as one task."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any

from evalbook.binding.evaluator import Identity
from evalbook.binding.signature import TASK_OFFER, Binding, Offer, bind, name_of, parameters_of
from evalbook.binding.simulated import USER, Simulated
from evalbook.conversations.sharing import States
from evalbook.conversations.stage import Stage
from evalbook.conversations.users import PROMPT, Said, is_script, next_from_model, require_playable
from evalbook.engine.harness import current_task, harness_named
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.fields import quoted
from evalbook.evaluators.judges.asking import JudgeModel
from evalbook.evaluators.judges.models import Messages, attributes_of
from evalbook.records import Example
from evalbook.tracing.messages import Turn, turns_of
from evalbook.values import Json, to_json

AGENT_OFFER = Offer("agent", ("messages", "state", *TASK_OFFER.names), "messages", ())
SETUP_OFFER = TASK_OFFER._replace(role="setup")

_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
# Not on the task, which is fingerprinted and sent to workers.
_states: "weakref.WeakKeyDictionary[Simulation, States]" = weakref.WeakKeyDictionary()


def simulate(
    agent: Callable[..., Any],
    *,
    model: str | None = None,
    llm: Any = None,
    max_turns: int = 10,
    setup: Callable[..., Any] | None = None,
    cache: bool = False,
) -> Callable[..., Any]:
    """Make a task that holds a whole conversation between an agent and a simulated user.

    An example's input is the user's brief, which `model` plays, or a list of texts, which is a
    script. `model`, `llm` and `cache` are as for a judge. The agent gets at most `max_turns`.

    `agent` is called once a turn, and returns its reply as text or as messages. It may ask for
    `messages`, `state`, a task's names and the experiment's `params`. `setup` makes each run's
    `state`. As a generator, it yields the state, cleans up, and may return the state to record.

    The output has `messages`, `ended` (`"user"` or `"max_turns"`) and, if it is JSON, `state`.

    >>> chat = simulate(lambda messages: messages[-1]["content"].upper())
    >>> runs = run_experiment([{"input": ["hi", "bye"]}], chat, progress=False).runs
    >>> [output] = [run.output for run in runs.values()]
    >>> [each["content"] for each in output["messages"]], output["ended"]
    (['hi', 'HI', 'bye', 'BYE'], 'user')
    """
    if type(max_turns) is not int or max_turns < 1:
        raise UsageError(f"max_turns must be a whole number from 1, not {max_turns!r}.")
    if model is None and (llm is not None or cache):
        raise UsageError("llm and cache are for the user's model. Name that too, with model=.")
    player = None if model is None else JudgeModel.of("simulate", model, llm, cache)
    return Simulation(agent, _new_dict if setup is dict else setup, player, max_turns)


def _new_dict() -> dict[Any, Any]:
    """`dict` itself has no signature to bind."""
    return {}


class Simulation(Simulated):
    """A task whose parameters are those of the agent and the setup together."""

    def __init__(
        self,
        agent: Callable[..., Any],
        setup: Callable[..., Any] | None,
        model: JudgeModel | None,
        max_turns: int,
    ) -> None:
        self.agent, self.setup, self._model, self._max_turns = agent, setup, model, max_turns
        self.__name__, self.__wrapped__ = name_of(agent), agent
        played = {"model": model.name, "llm": model.given, "prompt": PROMPT} if model else {}
        self.user_identity = Identity(USER, played | {"max_turns": max_turns})
        inspect.signature(self)  # It refuses what is no function.

    @property
    def __signature__(self) -> inspect.Signature:
        """Which of their other parameters need a value is known only with the experiment's."""
        found = [] if self.setup is None else parameters_of(self.setup, "The setup", SETUP_OFFER)
        found += parameters_of(self.agent, "The agent", AGENT_OFFER)
        keywords = {
            each.name: each.replace(
                kind=Parameter.KEYWORD_ONLY,
                default=... if each.default is each.empty else each.default,
            )
            for each in found
            if each.kind in _NAMED and each.name not in ("input", "messages", "state")
        }
        rest = [each for each in found if each.kind == Parameter.VAR_KEYWORD][:1]
        first = Parameter("input", Parameter.POSITIONAL_OR_KEYWORD)
        return inspect.Signature([first, *keywords.values(), *rest])

    def check_params(self, names: Iterable[str]) -> None:
        self._bound(dict.fromkeys(names))

    def precheck(self, examples: Iterable[Example]) -> None:
        for example in examples:
            require_playable(example.input, self._model, f"The input of example {example.id!r}")
        if model := self._model:
            attributes_of(model.client, model.name, None)  # It needs a key, and loads the prices.

    async def __call__(self, input: Json, **given: Any) -> dict[str, Json]:
        require_playable(input, self._model, "The input")
        agent, setup = self._bound(given)
        stage = Stage(self.agent, _states.setdefault(self, States()))
        messages: Messages = []
        if call := current_task():
            call.output_so_far = {"messages": messages}

        def value_of(name: str) -> Any:
            """Copies, so that the record and the brief stay as they are."""
            values = given | {"input": input, "messages": messages}
            return stage.state if name == "state" else copy.deepcopy(values[name])

        async with stage.set_up(setup and functools.partial(setup, value_of)):
            for turn in range(self._max_turns + 1):
                said = await self._next(input, messages, turn, stage)
                if not said.text or turn == self._max_turns:
                    break
                messages.append({"role": "user", "content": said.text})
                reply = await stage.reply(functools.partial(agent, value_of))
                messages += _new_messages(reply, messages)
                if said.is_last:
                    break
        ended = "user" if said.is_last else "max_turns"
        return {"messages": messages, "ended": ended, **stage.ending}

    async def _next(self, brief: Json, messages: Messages, turn: int, stage: Stage) -> Said:
        if is_script(brief):
            return Said(brief[turn], False) if turn < len(brief) else Said("", True)
        assert self._model
        with harness_named("Simulated user"):
            return await next_from_model(self._model, brief, messages, stage.aside)

    def _bound(self, given: Mapping[str, Any]) -> tuple[Callable[..., Any], Any]:
        """The agent and the setup, each as a function of where its arguments come from."""
        agent, binding = _bind(self.agent, AGENT_OFFER, given)
        who = f"The agent {self.__name__!r}"
        if not binding.asks_for("messages"):
            raise UsageError(f"{who} would not see the conversation. Have it take 'messages'.")
        if binding.asks_for("state") and self.setup is None:
            raise UsageError(f"{who} asks for 'state'. Give simulate a setup= that makes it.")
        setup = None
        if self.setup is not None:
            function, its_binding = _bind(self.setup, SETUP_OFFER, given)
            setup = functools.partial(its_binding.call, function)
        return functools.partial(binding.call, agent), setup


def _bind(
    function: Callable[..., Any], offer: Offer, given: Mapping[str, Any]
) -> tuple[Callable[..., Any], Binding]:
    """The function with those of the experiment's parameters that it takes."""
    parameters = parameters_of(function, f"The {offer.role}", offer)
    names = {each.name for each in parameters}
    takes_any = any(each.kind == Parameter.VAR_KEYWORD for each in parameters)
    params = {n: v for n, v in given.items() if n not in offer.names and (takes_any or n in names)}
    function = functools.partial(function, **params)
    needed = (each for each in parameters if each.default is each.empty and each.kind in _NAMED)
    if offer is SETUP_OFFER and not {each.name for each in needed} - params.keys():
        # It needs nothing, so a lone parameter keeps its default.
        return function, Binding((), {name: name for name in offer.names if name in names})
    return function, bind(function, name_of(function), offer)


def _new_messages(reply: object, earlier: Messages) -> Messages:
    """An agent may also return the whole conversation, with its reply at the end."""
    if isinstance(reply, str):
        return [{"role": "assistant", "content": reply}]
    value = to_json(reply, "The agent's reply")
    messages = value if isinstance(value, list) else [value]
    turns = turns_of(messages)
    start = _start_of_reply(turns, turns_of(earlier))
    if len(turns) != len(messages) or not any(each.role == "assistant" for each in turns[start:]):
        raise DataError(
            "The agent must return its reply as text, or as messages such as "
            f"{{'role': 'assistant', 'content': ...}}, not {quoted(value)}."
        )
    # An SDK's message has a null for each thing that it lacks, which an API may not take back.
    return [
        {key: each for key, each in message.items() if each is not None or key == "content"}
        for message in messages[start:]
    ]


def _start_of_reply(turns: list[Turn], earlier: list[Turn]) -> int:
    """After the user's last message, to which the agent may have added, as for retrieval.

    Some APIs give a tool's result the user's role too.
    """
    asked = earlier[-1].text
    theirs = [at for at, (role, text) in enumerate(turns) if role == "user" and text[:1] != "←"]
    if same := [at for at in theirs if turns[at].text == asked and at >= len(earlier) - 1]:
        return same[-1] + 1
    return theirs[-1] + 1 if theirs and turns[0].role != "assistant" else 0
