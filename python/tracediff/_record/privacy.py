"""What a recording may take from the environment. The core's `privacy` module has the rules for source and messages."""

import hashlib
import os
import re
import sys

from tracediff._core import is_plain_name, names_a_secret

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
#: Any value of this length might be a secret. Shorter ones would blank out ordinary words, so they count only where
#: their name says so.
_SHORTEST_SECRET, _SHORTEST_NAMED_SECRET = 8, 4
#: A short number is a size or an id, as in `--pad_token 2048`, unless it is called a password.
_PASSWORD_NAME = re.compile(r"(pass(word|wd|code|phrase)?|secret|(?<![a-z])pin)$", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?([,x ]+[-+]?[\d.]+(e[-+]?\d+)?)*")
#: A job may take a secret out of its environment once it has read it.
_FIRST_ENVIRONMENT = dict(os.environ)


def allowed_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in ALLOWED_VARIABLES if name in os.environ}


def _secrets() -> list[str]:
    arguments, variables = sys.argv[1:], [*_FIRST_ENVIRONMENT.items(), *os.environ.items()]
    named = [(name, value) for name, value in variables if name not in ALLOWED_VARIABLES]
    named += zip(["", *arguments], arguments, strict=False)
    named += [(name, value) for name, _, value in (word.partition("=") for word in arguments)]
    # The password of a URL, and the fields of JSON.
    for _, value in list(named):
        named += [("password", part) for part in re.findall(r"://[^/@\s]*?:([^/@\s]+)@", value)]
        named += re.findall(r'"(\w+)":\s*"?([^",}]+)', value)
    return sorted({value for name, value in named if may_be_secret(name, value)}, key=len, reverse=True)


def may_be_secret(name: str, value: str) -> bool:
    if len(value) < _SHORTEST_NAMED_SECRET:
        return False
    is_long, is_named = len(value) >= _SHORTEST_SECRET, names_a_secret(name)
    if _NUMBERS.fullmatch(value):
        return bool(_PASSWORD_NAME.search(name)) or (is_long and is_named) or len(value) >= 2 * _SHORTEST_SECRET
    return is_long or is_named


def without_secrets(text: str) -> str:
    """For a secret that looks like an ordinary word or number."""
    for secret in _secrets():
        text = text.replace(secret, "…")
    return text.encode(errors="replace").decode()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def describe_key(key: str | int, readable: bool) -> str:
    """A loop's key, if it is a name. Of any other, one byte of a hash: it shows an order, and identifies none."""
    text = str(key)
    is_name = readable and without_secrets(text) == text and is_plain_name(text)
    return repr(key) if is_name else f"<{digest(text)[:2]}>"


def text_key(given: str, folder: str) -> int:
    """Without `tracediff run`, only the ranks of one host share a secret: the id of its boot."""
    if not given:
        try:
            with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
                given = hashlib.sha256(boot.read() + os.fsencode(folder)).hexdigest()
        except OSError:
            given = os.urandom(16).hex()
    return int(given[:32], 16)
