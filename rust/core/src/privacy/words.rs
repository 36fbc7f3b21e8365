//! Tells ordinary words and names from what may be a secret.

use std::sync::LazyLock;

use regex::Regex;

const LONGEST_WORD: usize = 24;
const LONGEST_NAME: usize = 40;

pub(super) fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// `loss`, `No`, `SUM`, `float32`, `AddmmBackward0` and `512`, but not `hf4kQ9` or `DUMMYpass`.
fn is_plain_word(word: &str) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^(?:(?:[A-Z]+|[A-Z][a-z]|[a-z]*(?:[A-Z][a-z]{2,})*)(?:[0-9]{1,3}[a-z]?)?|[0-9]{1,6})$",
        )
    });
    word.len() <= LONGEST_WORD && WORD.is_match(word)
}

pub(super) fn has_only_plain_words(text: &str) -> bool {
    let mut words = text.split(|letter: char| !letter.is_alphanumeric());
    words.all(is_plain_word)
}

/// A short name, key or path that is made of ordinary words. A sentence is data, and a URL may hold
/// a password.
pub fn is_plain_name(text: &str) -> bool {
    text.len() <= LONGEST_NAME
        && !text.trim().contains([' ', '@', '?'])
        && !text.contains("://")
        && has_only_plain_words(text)
}

/// `HF_TOKEN`, `apiKey` and `db.password`, but not `max_tokens`, `tokenizer` or `key`.
pub fn names_a_secret(name: &str) -> bool {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"(?i:secret|passw|passph|passcode|credential|bearer|login|(?:api|access|private|license|auth)[_-]?key)",
            r"|(?i:(?:^|[^a-z])(?:token|auth|authorization|pwd|pw|pin|dsn|cookie)$)|[a-z]Token$|KEY$|(?i:_pass$)",
        ))
    });
    SECRET.is_match(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_kept_and_keys_are_not() {
        for name in [
            "train",
            "cpu:gloo,cuda:nccl",
            "layers.0.conv2d",
            "out/STOP",
            "%.3f",
            " ",
        ] {
            assert!(is_plain_name(name), "{name}");
        }
        for text in [
            "hf_aB3dE9fG",
            "DUMMYpass",
            "two words",
            "pg://u:p@host",
            "9f86d081884c",
            "1234567",
        ] {
            assert!(!is_plain_name(text), "{text}");
        }
    }

    #[test]
    fn names_of_secrets() {
        assert!(
            ["HF_TOKEN", "apiKey", "self.password", "WANDB_KEY"]
                .into_iter()
                .all(names_a_secret)
        );
        assert!(
            !["max_tokens", "tokenizer", "key", "pin_memory"]
                .into_iter()
                .any(names_a_secret)
        );
    }
}
