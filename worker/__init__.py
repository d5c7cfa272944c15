"""Agents, tools, and the worker that runs them."""

from runlane.worker.agent import Agent
from runlane.worker.app import App
from runlane.worker.builtin import ask_user, escalate
from runlane.worker.context import ToolContext
from runlane.worker.mcp import MCPServer
from runlane.worker.schedules import Schedule
from runlane.worker.settings import WorkerSettings
from runlane.worker.tools import OutcomeUnknown, Tool, ToolError, tool
from runlane.worker.worker import Worker
from runlane.worker.workflow import Flow, StepError, Workflow, workflow

__all__ = [
    "Agent",
    "App",
    "Flow",
    "MCPServer",
    "OutcomeUnknown",
    "Schedule",
    "StepError",
    "Tool",
    "ToolContext",
    "ToolError",
    "Worker",
    "WorkerSettings",
    "Workflow",
    "ask_user",
    "escalate",
    "tool",
    "workflow",
]
