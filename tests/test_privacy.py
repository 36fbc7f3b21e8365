"""What is blanked out of an exception's message."""

import pytest

from tracediff._record.privacy import without_secrets


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max_tokens 2048", "shape '[2048, 64]' is invalid"),
        ("--pad_token 50256 --num_key_value_heads=1024", "index 50256 is out of bounds for size 1024"),
        ("--max_tokens 10000000 --lr 0.0000125", "stopped after 10000000 tokens at 0.0000125"),
        ("--tokenizer gpt2 --keys mean", "gpt2 has no mean"),
    ],
)
def test_sizes_and_ordinary_words_stay(monkeypatch, arguments, message):
    monkeypatch.setattr("sys.argv", ["train.py", *arguments.split()])
    assert without_secrets(message) == message


@pytest.mark.parametrize(
    "arguments",
    ["--token abcd", "--apiKey=abcd", "--password 1234", "--hf_token 12345678", "--url https://a:b@c", "opensesame"],
)
def test_what_may_be_a_secret_goes(monkeypatch, arguments):
    monkeypatch.setattr("sys.argv", ["train.py", *arguments.split()])
    assert without_secrets(f"refused {arguments.replace('=', ' ').split()[-1]}!") == "refused …!"
