"""A run's input is a script: it tells the model server, or the workflow, which calls to make."""

import json


def call(tool, action=None, **arguments):
    """`action` names the deed in the ledger."""
    return {"tool": tool, "arguments": arguments if action is None else {"action": action, **arguments}}


def script(name, *turns, **twists):
    """Each turn is a call or a list of them. After the last, the answer is `answer_to(name)`.

    A twist names the step, from 1, at which the model server misbehaves: `hold` keeps its reply back and `fail`
    refuses the request, both until `ModelServer.relent`; `stumble` answers 503 once.
    """
    return json.dumps({"name": name, "turns": [t if isinstance(t, list) else [t] for t in turns], **twists})


def answer_to(name):
    return f"All of {name} is done."
