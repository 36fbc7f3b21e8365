//! Keeps an exception's wording and its sizes. A word stays only if it is known to come from code.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use rustc_hash::FxHashSet;

use super::words::{has_only_plain_words, pattern};

const LONGEST_MESSAGE: usize = 2000;
const LONGEST_NUMBER: usize = 12;
/// What Python and torch print for their own objects.
const PRINTED: &str = "None NoneType True False int float str list dict tuple bool bytes object torch \
    Tensor tensor Size cpu cuda nan inf float16 bfloat16 float32 float64 int32 int64 uint8 e Errno \
    Traceback most recent call last File line in";

static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"\w+"));

/// The words of the code that may have written a message.
#[derive(Clone, Default)]
pub struct Vocabulary(FxHashSet<Box<str>>);

impl Vocabulary {
    /// `code` holds no secret: it is a library's, or has been through [`super::redact_source`].
    pub fn add(&mut self, code: &str) {
        // `\n` is no part of the word after it.
        let code = code.replace("\\n", " ");
        for word in WORD.find_iter(&code) {
            if !self.0.contains(word.as_str()) {
                self.0.insert(word.as_str().into());
            }
        }
    }

    fn knows(&self, word: &str) -> bool {
        let is_number = word.len() <= LONGEST_NUMBER
            && word
                .chars()
                .all(|letter| letter.is_ascii_digit() || letter == 'x' || letter == 'e');
        is_number || self.0.contains(word) || PRINTED.split(' ').any(|known| known == word)
    }
}

/// Who put a message together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    /// Its messages quote ops, shapes and devices, and no data.
    Torch,
    /// Other native code, such as Python's own, which quotes the values that it refuses.
    NativeCode,
    /// It can put anything anywhere.
    PythonCode,
}

/// The message with `…` for all that may have come from data, the environment or a secret.
pub fn redact_message(message: &str, author: Author, vocabulary: &Vocabulary) -> String {
    static ALWAYS: LazyLock<[(Regex, &str); 5]> = LazyLock::new(|| {
        [
            (r"(?s)(tensor|array)\(\[.*?(?:\][^()]*\)|$)", "$1(…)"),
            (r"(?:-?[0-9][0-9.e+-]*[,\s]+){9,}-?[0-9][0-9.e+-]*", "…"),
            (r"\b([a-z][a-z0-9+]*://)[^\s'\x22)]+", "$1…"),
            // An address would make one error look different on each rank.
            (r" at 0x[0-9a-f]+>", ">"),
            (
                r"((?i:password|secret|token|key|authorization)=|Bearer )[^\s,;)]+",
                "$1…",
            ),
        ]
        .map(|(text, new)| (pattern(text), new))
    });
    static QUOTED: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?s)\B'.*'\B|\B".*"\B"#));
    static RUN: LazyLock<Regex> = LazyLock::new(|| pattern(r"…(?:[ _./-]*…)+"));
    let mut text: String = message.chars().take(4 * LONGEST_MESSAGE).collect();
    for (regex, new) in ALWAYS.iter() {
        text = regex.replace_all(&text, *new).into_owned();
    }
    let keep = |text: &str, is_kept: &dyn Fn(&str) -> bool| {
        let word = |found: &Captures| {
            if is_kept(&found[0]) {
                found[0].to_owned()
            } else {
                "…".into()
            }
        };
        WORD.replace_all(text, word).into_owned()
    };
    let is_known = |word: &str| vocabulary.knows(word);
    text = match author {
        Author::Torch => keep(&text, &|word| is_known(word) || is_identifier(word)),
        Author::NativeCode => {
            let quoted = QUOTED.replace_all(&text, |found: &Captures| keep(&found[0], &is_known));
            keep(&quoted, &|word| {
                is_known(word) || has_only_plain_words(word)
            })
        }
        Author::PythonCode => keep(&text, &is_known),
    };
    // The end of a long message often says what it is about.
    let letters: Vec<char> = RUN.replace_all(&text, "…").chars().collect();
    match letters.len().checked_sub(LONGEST_MESSAGE) {
        Some(excess @ 1..) => [
            &letters[..LONGEST_MESSAGE / 2],
            &['…'],
            &letters[LONGEST_MESSAGE / 2 + excess..],
        ]
        .concat()
        .iter()
        .collect(),
        _ => letters.iter().collect(),
    }
}

/// `ncclInvalidUsage` and `ProcessGroupNCCL`, but nothing that mixes letters with digits as a key does.
fn is_identifier(word: &str) -> bool {
    let mut parts = word.split('_');
    parts.all(|part| {
        part.chars().all(|letter| letter.is_ascii_alphabetic()) && part.len() < 32
            || has_only_plain_words(part)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(message: &str, author: Author) -> String {
        let mut vocabulary = Vocabulary::default();
        vocabulary.add("raise ValueError(f'cannot parse row {row}: {text}'); batch['labels']");
        redact_message(message, author, &vocabulary)
    }

    #[test]
    fn wording_and_sizes_stay() {
        let shapes =
            "mat1 and mat2 shapes cannot be multiplied (4x8 and 16x2) in c10d::ProcessGroupNCCL";
        assert_eq!(redacted(shapes, Author::Torch), shapes);
        assert_eq!(redacted("'labels'", Author::NativeCode), "'labels'");
    }

    #[test]
    fn data_goes() {
        let cases = [
            (
                "cannot parse row 17: my private words",
                Author::PythonCode,
                "cannot parse row 17: …",
            ),
            (
                "invalid literal for int(): 'it's private'",
                Author::NativeCode,
                "invalid literal for int(): '…'…'",
            ),
            (
                "no store at tcp://u:pass@host/?x=1 yet",
                Author::Torch,
                "no store at tcp://… yet",
            ),
            (
                "row [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]",
                Author::PythonCode,
                "row […]",
            ),
        ];
        for (message, author, expected) in cases {
            assert_eq!(redacted(message, author), expected);
        }
    }
}
