"""Recordings get attached to bug reports, so nothing from the environment or the command line gets in unasked."""

import hashlib
import os
import re
import sys

ALLOWED_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "CUDA_VISIBLE_DEVICES",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_PROCID",
    "SLURM_NTASKS",
)
_SHORTEST_SECRET = 8
_SENSITIVE_NAME = re.compile("key|token|secret|pass|auth|cred", re.IGNORECASE)
_MAX_MESSAGE = 2000


def allowed_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in ALLOWED_VARIABLES if name in os.environ}


def _secrets() -> list[str]:
    """Any value might be one. Short values would blank out ordinary words, so those count only by their name."""
    arguments = sys.argv[1:]
    named = [(name, value) for name, value in os.environ.items() if name not in ALLOWED_VARIABLES]
    named += zip(["", *arguments], arguments, strict=False)
    named += [(name, value) for name, _, value in (word.partition("=") for word in arguments)]
    values = {value for name, value in named if len(value) >= (4 if _SENSITIVE_NAME.search(name) else _SHORTEST_SECRET)}
    return sorted(values, key=len, reverse=True)


def scrub(message: str) -> str:
    for secret in _secrets():
        message = message.replace(secret, "***")
    message = re.sub(r"tensor\(\[.*?\][^()]*\)", "tensor(...)", message[: 4 * _MAX_MESSAGE], flags=re.DOTALL)
    return message[:_MAX_MESSAGE].encode(errors="replace").decode()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def describe_key(key: str | int, readable: bool) -> str:
    """A loop's key as text, if it looks like a name; otherwise just enough to compare it."""
    text = str(key)
    is_name = readable and re.fullmatch(r"[\w./-]{1,40}", text) and scrub(text) == text
    return repr(key) if is_name else f"<{digest(text)}>"
