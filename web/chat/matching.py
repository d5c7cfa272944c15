"""Tell which of a thread's messages a page has sent again, and whether the page has missed later ones."""

import re
from collections.abc import Iterator

from runlane.schemas.base import digest
from runlane.schemas.errors import ConflictError
from runlane.schemas.messages import Content, files_in, text_of
from runlane.schemas.thread import Thread, ThreadToolMessage, ThreadUserMessage
from runlane.web.chat.protocol import Message

_STORED_ID = re.compile(r"(?:[0-9a-f]{32}|import-[0-9a-f]{20}-[0-9]+):[0-9]+")
IS_ANSWER = "The message became an answer, which cannot be edited."
IS_BEHIND = "The chat has later messages, which the page has not seen."


def find_original(message: Message, content: Content, thread: Thread) -> ThreadUserMessage | None:
    """Find the stored message that this one repeats or is to replace.

    A replaced one leads to its replacement only if that has the same words, or if the page may be editing it again.
    """
    may_edit = message.again and not (message.regenerates and _STORED_ID.fullmatch(message.id))
    for one in _newest_first(thread):
        if one.id == message.id or (page_id_of(one) == message.id and (may_edit or repeats(message, content, one))):
            if message.again and not is_current(message, thread):
                raise ConflictError(IS_BEHIND)
            return one
    if _STORED_ID.fullmatch(message.id) or (message.again and message.id in thread.replaced_page_ids):
        raise ConflictError("The message has been replaced, or was never in this chat.")
    return None


def find_answer(message: Message, content: Content, thread: Thread) -> ThreadToolMessage | None:
    """Find the answer that this message became when it was sent before."""
    answers = [one for one in thread.messages if one.role == "tool" and page_id_of(one) == message.id]
    same = next((one for one in answers if one.mark and one.mark.page_digest == digest_of(message, content)), None)
    if answers and message.again and not same:
        raise ConflictError(IS_ANSWER)
    return same


def is_current(message: Message, thread: Thread) -> bool:
    """Whether the page knows of the user's latest message, as far as can be told."""
    latest = next(_newest_first(thread))
    return message.latest in (None, latest.id) or (message.again and message.latest == page_id_of(latest))


def has_other_under_way(message: Message, thread: Thread) -> bool:
    """Whether one of the user's other messages has an unfinished run."""
    return any(one.run_id in thread.active and page_id_of(one) != message.id for one in _newest_first(thread))


def _newest_first(thread: Thread) -> Iterator[ThreadUserMessage]:
    return (one for one in reversed(thread.messages) if one.role == "user" and one.mark)


def page_id_of(stored: ThreadUserMessage | ThreadToolMessage) -> str | None:
    """A page may know a message by the id that it sent it with, until it reloads."""
    return stored.mark.page_id if stored.mark else None


def repeats(message: Message, content: Content, stored: ThreadUserMessage) -> bool:
    """A page has a message as it was typed until it is shown the stored one, which middleware may have rewritten."""
    return digest_of(message, content) in (digest_of(message, stored.content), stored.mark and stored.mark.page_digest)


def digest_of(message: Message, content: Content) -> str:
    return digest(message.id, text_of(content), *(file.id for file in files_in(content)))
