"""The calculator agent on the OpenAI Agents SDK, with its default API, which is Responses."""

from agents import Agent, Runner, function_tool

from configs.envs.calculator import calculator

agent = Agent(name="Solver", tools=[function_tool(calculator)])


async def solve(prompt: str) -> str:
    return (await Runner.run(agent, prompt, max_turns=3)).final_output
