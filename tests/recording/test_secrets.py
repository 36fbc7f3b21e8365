"""A secret, wherever a job holds it, is in no file and no report."""

import random
import stat
import string
import sys

import pytest

import tracediff
from tests.support.cli import forked
from tests.support.cli import tracediff as cli
from tests.support.programs import program

ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
PLACES = ["comment", "docstring", "literal", "password", "default", "header", "url"]
PLACES += ["variable", "popped", "argument", "field", "file", "text", "key"]
BODY = """
import json, urllib.parse
def connect(token="{default}"):
    "The key is {docstring}."
    return token
settings, password = ["{literal}", {{"Authorization": "{header}"}}], "{password}"  # {comment}
held = [connect(), password, settings, urllib.parse.urlparse(os.environ["DATABASE"]).password, os.environ["PLAIN"]]
held += [os.environ.pop("SERVICE_KEY"), sys.argv[1], json.loads(sys.argv[2])["key"], open("vault").read()]
text, key = open("corpus").read().split("\\n")
for letter in text:
    if letter != "\\n" and password != letter:
        pass
for name in (key, held[-1]):
    dist.all_reduce(x)
try:
    int(text)
except ValueError:
    dist.barrier()
if rank == 1:
    raise {kind}(f"cannot load row 17 of shape {{x.shape}}: {{held}} {{text}} https://me:{{held[-1]}}@host/")
dist.barrier()
"""


def secrets(seed):
    """Keys as services give them out, and where a place says that it holds a secret, plain words too."""
    source = random.Random(seed)

    def word():
        return "".join(source.choices(string.ascii_lowercase, k=9))

    def key():
        return source.choice(["", "hf_", "sk-"]) + "".join(source.choices(string.ascii_letters, k=14)) + "7Qx2"

    return {place: key() if place in ("literal", "key", "file") or seed % 2 else word() for place in PLACES}


@pytest.mark.parametrize("seed", range(3))
def test_no_secret_is_recorded_or_reported(run, tmp_path, seed):
    planted, folder = secrets(seed), tmp_path / "run0"
    folder.mkdir()
    (folder / "vault").write_text(planted["file"])
    (folder / "corpus").write_text(f"my {planted['text']} is here\n{planted['key']}")
    environment = {"DATABASE": f"pg://me:{planted['url']}@db.invalid/x"}
    environment |= {"PLAIN": planted["variable"], "SERVICE_KEY": planted["popped"]}
    command = [*forked(2), planted["argument"], f'{{"key": "{planted["field"]}"}}']
    source = program(BODY.format(kind=["RuntimeError", "KeyError", "OSError"][seed], **planted))
    job = run(source, command, *["--no-source"] * (seed == 2), environment=environment)
    assert job.wait() == 1
    outputs = [cli("analyze", job.traces, "--format", kind).stdout for kind in ("text", "json", "markdown", "html")]
    outputs += [path.read_bytes().decode("latin-1") for path in job.traces.rglob("*") if path.is_file()]
    assert [place for place, secret in planted.items() if any(secret[-8:] in output for output in outputs)] == []
    assert "cannot load row 17 of shape torch.Size([4, 8])" in outputs[0]


def test_a_text_cannot_be_read_from_the_loop_that_tests_it(run):
    source = "import torch\nfor letter in open(__file__).read() * 3:\n    if letter != 'é':\n        pass\n"
    jobs = [run(source + "#" + filler * 300, [sys.executable, "job.py"], environment=ALONE) for filler in ("ab", "aa")]
    assert [job.wait() for job in jobs] == [0, 0]
    sizes = [next(job.traces.rglob("rank0*.tdj")).stat().st_size for job in jobs]
    assert abs(sizes[0] - sizes[1]) < 300


def test_a_recording_is_no_more_readable_than_its_source(run):
    job = run(
        program("import private\ndist.barrier()"),
        ["sh", "-c", f"echo 'x = 1' >private.py; chmod 600 private.py; exec {sys.executable} job.py"],
        environment=ALONE,
    )
    assert job.wait() == 0
    cli("analyze", job.traces, "--format", "html", "-o", job.folder / "report.html")
    files = [*job.traces.rglob("rank0*.tdj"), *job.traces.rglob("report.json"), job.folder / "report.html"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [0o600] * 3
    assert tracediff.analyze(job.traces).status == "ok"


def test_the_wording_of_a_failed_import_stays(ranks):
    job = ranks(program("import flash_attention_that_is_absent"), 1)
    job.join()
    assert "No module named 'flash_attention_that_is_absent'" in str(tracediff.analyze(job.traces))
