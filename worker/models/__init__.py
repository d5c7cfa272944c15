"""Models: the protocol that the loop speaks, and clients for the three common HTTP APIs."""

from runlane.worker.models.anthropic import AnthropicMessages
from runlane.worker.models.base import Failure, Model, ModelError, Reply, Request, ToolSpec
from runlane.worker.models.chat import OpenAIChat
from runlane.worker.models.prices import Prices
from runlane.worker.models.resolve import resolve_model
from runlane.worker.models.responses import OpenAIResponses

__all__ = [
    "AnthropicMessages",
    "Failure",
    "Model",
    "ModelError",
    "OpenAIChat",
    "OpenAIResponses",
    "Prices",
    "Reply",
    "Request",
    "ToolSpec",
    "resolve_model",
]
