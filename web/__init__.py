"""The HTTP gateway and the dashboard. They need Redis, and none of the user's code."""

from runlane.web.gateway import Gateway
from runlane.web.server import serving
from runlane.web.settings import ApiKey, GatewaySettings, Webhook

__all__ = ["ApiKey", "Gateway", "GatewaySettings", "Webhook", "serving"]
