"""Keep the secrets in URLs and commands out of logs, configs and dashboards."""

import os
import re

HIDDEN = "***"

_URL = re.compile(
    r"(?P<scheme>\w+://)(?P<user>[^/\s:]*:[^\s?]*@|[^/\s]*@)?(?P<place>[^?#\s]*)(?P<query>[?#][^\s'\"]+)?"
)
# `?token=${TOKEN}` names a secret without holding it.
_VARIABLES_ONLY = re.compile(r"([?&][\w-]+=\$\{\w+\})+")
_HARMLESS_WORD = re.compile(
    r"-[a-zA-Z]{0,4}|--[a-z-]+|\|\|?|\$\w+|\$\{\w+\}|true|z?cat|curl|wget|aws|s3|cp|gsutil|gcloud|storage|rclone"
)
_SHARD_WORD = re.compile(r"['\"]?(\w+://[^=?]*|[^=?@]*)\.(tar|tgz)[\w.]*(\?\S*)?['\"]?")


def redact(source: str) -> str:
    """A data source without its secrets. Any word of a command may be one, so only known ones are kept."""
    before, pipe, command = source.partition("pipe:")
    words = (
        word if _HARMLESS_WORD.fullmatch(word) or _SHARD_WORD.fullmatch(word) else HIDDEN for word in command.split()
    )
    return "::".join(map(redact_urls, re.split(r"::(?=\w+://)", before + pipe + " ".join(words))))


def redact_urls(text: str) -> str:
    """Hide the user, password and query of every URL in a text."""

    def public(url: re.Match[str]) -> str:
        user = f"{HIDDEN}@" if url["user"] else ""
        query = url["query"] or ""
        if query and not _VARIABLES_ONLY.fullmatch(query):
            query = f"?{HIDDEN}"
        return f"{url['scheme']}{user}{url['place']}{query}"

    return _URL.sub(public, text)


def with_variable_names(text: str) -> str:
    """Undo webdataset's filling of `${NAME}` from `WDS_NAME`. A short value is no secret, and could be anywhere."""
    for name, value in os.environ.items():
        if name.startswith("WDS_") and len(value) >= 8:
            text = text.replace(value, f"${{{name.removeprefix('WDS_')}}}")
    return text
