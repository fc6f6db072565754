"""The calculator agent as a graph of LangGraph's."""

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from configs.envs.calculator import calculator

tools = [tool(calculator, parse_docstring=True)]
model = ChatOpenAI(model="gpt-4o").bind_tools(tools)
builder = StateGraph(MessagesState)
builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode(tools, handle_tool_errors=True))
builder.add_edge(START, "model")
builder.add_conditional_edges("model", tools_condition)
builder.add_edge("tools", "model")
graph = builder.compile()


def solve(prompt: str) -> str:
    return graph.invoke({"messages": [("user", prompt)]})["messages"][-1].text
