"""Post a notification to a URL, in the form that its chat service takes. No message may mention anybody."""

import html
import re
import urllib.request
from http import HTTPStatus
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit

from tunekit.basics.values import json_text
from tunekit.system.version import VERSION

_LONGEST_TEXT = 2000
"""This is Discord's limit, which is the lowest."""
_REDIRECTS = (301, 302, 307, 308)
_MOST_REQUESTS = 5
# Discord refuses urllib's own User-Agent.
_HEADERS = {"Content-Type": "application/json; charset=UTF-8", "User-Agent": f"tunekit/{VERSION}"}

Message = dict[str, Any]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, which has no message, and take its answer for a delivery."""

    def redirect_request(self, *_: object) -> None:
        return None


def post(url: str, message: Message, seconds: float) -> None:
    """Deliver the message, or raise an `OSError`. It is posted again after a redirect within the same host."""
    data = json_text(_body_for(urlsplit(url).path, message)).encode()
    opener = urllib.request.build_opener(_NoRedirects)
    for _ in range(_MOST_REQUESTS):
        try:
            opener.open(urllib.request.Request(url, data, _HEADERS), timeout=seconds).close()
        except HTTPError as answer:
            url = _redirected(url, answer)
        else:
            return
    raise OSError("its URL redirects in a circle")


def _redirected(url: str, answer: HTTPError) -> str:
    """Return where to post next. Nothing is sent to a host that the user has not named, or without its encryption."""
    if answer.code == HTTPStatus.SEE_OTHER:
        # A form that has taken the message answers so, and posting again would repeat it. But so does a login page.
        raise OSError("its URL answers with another page, as before a login, so it may not have taken the message")
    location = answer.headers.get("Location")
    if not (answer.code in _REDIRECTS and location):
        raise answer
    target = urljoin(url, location)
    old, new = urlsplit(url), urlsplit(target)
    if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
        raise OSError(f"its URL redirects to {new.scheme}://{new.hostname}; if that is meant, make it `notify.url`")
    return target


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
