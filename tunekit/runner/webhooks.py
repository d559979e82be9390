"""Post a notification to a URL, in the form that its chat service takes. No message may mention anybody."""

import html
import re
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from tunekit.basics.values import json_text
from tunekit.system.version import VERSION

_LONGEST_TEXT = 2000
"""This is Discord's limit, which is the lowest."""
# Discord refuses urllib's own User-Agent.
_HEADERS = {"Content-Type": "application/json; charset=UTF-8", "User-Agent": f"tunekit/{VERSION}"}

Message = dict[str, Any]


def post(url: str, message: Message, seconds: float) -> None:
    data = json_text(_body_for(urlsplit(url).path, message)).encode()
    urllib.request.urlopen(urllib.request.Request(url, data, _HEADERS), timeout=seconds).close()


def _body_for(path: str, message: Message) -> Message:
    """Return the message in the form that the receiver takes, as each chat service has its own.

    A service is known by the path of its webhooks. Any other receiver gets the message as it is.
    """
    text = message["text"][:_LONGEST_TEXT]
    if re.match(r"/api/(v\d+/)?webhooks/", path):
        return message | _for_discord(text)
    if path.startswith("/v1/spaces/"):
        return _for_google_chat(text)  # It refuses any other field.
    if re.search("/(workflows|webhookb2)/", path):
        return message | _for_teams(text)
    if path.startswith("/services/"):
        return message | _for_slack(text)
    return message


def _for_discord(text: str) -> Message:
    return {"content": text, "allowed_mentions": {"parse": []}}


def _for_google_chat(text: str) -> Message:
    return {"text": text.replace("<users/", "< users/")}


def _for_teams(text: str) -> Message:
    """Return the text as an Adaptive Card, which is the form that the webhooks of Microsoft Teams take."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
    card["$schema"] = "http://adaptivecards.io/schemas/adaptive-card.json"
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
    return {"type": "message", "attachments": [attachment]}


def _for_slack(text: str) -> Message:
    return {"text": html.escape(text, quote=False)}
