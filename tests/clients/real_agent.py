"""An agent at its defaults, against a real model. Arguments: AGENT URL.

The task is to report a number that only a tool can give.
"""

import os
import sys

import coding_agent

agent, url = sys.argv[1:]
NUMBER = "7391"
QUESTION = "What is the code of the locker named blue? Use your tool to look it up."
# On two cores, reading a coding agent's first prompt takes many minutes.
SECONDS = 3600
os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="unused")


def locker_code(name: str) -> str:
    """Looks up the code of the locker with this name."""
    return NUMBER if "blue" in name.lower() else "There is no such locker."


if agent == "agents-sdk":
    import agents

    keeper = agents.Agent(name="Keeper", model="tiny", tools=[agents.function_tool(locker_code)])
    answer = agents.Runner.run_sync(keeper, QUESTION).final_output
elif agent == "langchain":
    from langchain.agents import create_agent

    state = create_agent("openai:tiny", tools=[locker_code]).invoke({"messages": [("user", QUESTION)]})
    answer = state["messages"][-1].text
else:
    task = "Run the shell command `cat code.txt` with your tool, and then tell me the number that it printed."
    events = coding_agent.run(agent, url, task, {"code.txt": f"{NUMBER}\n"}, SECONDS)
    answer = coding_agent.last_answer(agent, events)
assert NUMBER in answer, answer
