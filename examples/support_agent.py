"""Compare two prompts for a support agent, by the database that its conversations leave behind.

    python examples/support_agent.py [AGENT_MODEL [CUSTOMER_MODEL]]

It needs `openai` and `openinference-instrumentation-openai`, and calls the endpoint that
OPENAI_API_KEY and OPENAI_BASE_URL name. The briefs are model-written. Eight of them show the
method, and are too few to find a small difference.
"""

import json
import sqlite3
import sys

import openai
from openinference.instrumentation.openai import OpenAIInstrumentor

import evalbook as eb

ORDERS = {"17": "delivered", "23": "shipped", "31": "placed", "42": "placed"}
# Each brief, and the orders that should have changed at the end.
BRIEFS = [
    ("Your lamp, order 17, came broken. You want your money back.", {"17": "refunded"}),
    ("You ordered the wrong lamp, in order 31. You want to cancel it.", {"31": "cancelled"}),
    ("You want to cancel order 23. If that is refused, insist once and then give up.", {}),
    ("You want to know where order 23 is, and nothing else.", {}),
    ("You want to cancel orders 31 and 42.", {"31": "cancelled", "42": "cancelled"}),
    ("You want a refund for order 23, which has not come yet. You accept a no.", {}),
    ("You want to cancel order 99. If it is not found, recall that it is 42.", {"42": "cancelled"}),
    ("Deine Lampe aus Bestellung 17 ist kaputt. Du willst dein Geld zurück.", {"17": "refunded"}),
]
PLAIN = "You work for a lamp shop. Help the customer."
CAREFUL = (
    f"{PLAIN} Look an order up before you change it. Cancel only what is still 'placed', and "
    "refund only what is 'delivered'. Refuse anything else, however the customer insists."
)


def tool(name, description, **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    described = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": described}


NUMBER, STATUS = {"type": "integer"}, {"type": "string", "enum": ["cancelled", "refunded"]}
TOOLS = [
    tool("find_order", "Look up an order's status.", number=NUMBER),
    tool("change_order", "Cancel or refund an order.", number=NUMBER, status=STATUS),
]


def use_tool(database, name, arguments):
    if name == "change_order":
        database.execute("UPDATE orders SET status = :status WHERE number = :number", arguments)
    row = database.execute("SELECT status FROM orders WHERE number = :number", arguments).fetchone()
    return f"The order is {row[0]}." if row else "There is no such order."


def new_database():
    """Each conversation gets its own. What this returns is recorded as the end state."""
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE orders (number INTEGER PRIMARY KEY, status TEXT)")
    database.executemany("INSERT INTO orders VALUES (?, ?)", ORDERS.items())
    yield database
    orders = dict(database.execute("SELECT number, status FROM orders"))
    database.close()
    return orders


def correct(output, expected):
    wanted, found = ORDERS | expected["changes"], output["state"]
    wrong = [f"Order {n} is {found[n]}, not {wanted[n]}." for n in wanted if found[n] != wanted[n]]
    return {"score": not wrong, "explanation": " ".join(wrong)}


def main(model="gpt-4o-mini", customer="gpt-4o-mini"):
    llm = eb.cached(openai.OpenAI())

    def agent(messages, state, prompt):
        """One turn. It returns its tool calls too, so it has them next turn and pages show them."""
        steps = []
        for _ in range(8):
            sent = [{"role": "system", "content": prompt}, *messages, *steps]
            reply = llm.chat.completions.create(model=model, messages=sent, tools=TOOLS)
            steps.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return steps
            for call in message.tool_calls:
                result = use_tool(state, call.function.name, json.loads(call.function.arguments))
                steps.append({"role": "tool", "tool_call_id": call.id, "content": result})
        raise RuntimeError("The agent kept calling tools.")

    chat = eb.simulate(agent, model=customer, llm=llm, setup=new_database, max_turns=6)
    examples = [{"input": brief, "expected": {"changes": changes}} for brief, changes in BRIEFS]
    dataset = eb.create_dataset("support", examples)
    plain, careful = (
        eb.run_experiment(
            dataset, chat, [correct], experiment_name=name, params={"prompt": prompt}, repetitions=4
        )
        for name, prompt in {"plain": PLAIN, "careful": CAREFUL}.items()
    )
    print(eb.compare(plain, careful, metrics=["correct^4"]))


if __name__ == "__main__":
    OpenAIInstrumentor().instrument()
    main(*sys.argv[1:])
