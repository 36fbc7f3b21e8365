//! The plain values that a condition read.

use serde::{Deserialize, Serialize};

use super::{Line, Text};

/// A value that is safe to keep and cheap to read. A tensor never has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Value {
    /// It is no plain value, or reading it would have run code.
    Unknown,
    /// `None`.
    None,
    /// `True` or `False`.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// The bits of a float, so that NaN equals itself.
    Float(u64),
    /// The length of a built-in container.
    Length(u64),
    /// The hash of a string that is written in the source.
    Text(u16),
    /// The hash of any other string, under a secret.
    KeyedText {
        /// Stands for the secret. Hashes under different ones cannot be compared.
        key: u16,
        /// The hash.
        hash: u16,
    },
    /// Some object that is not `None`.
    Object,
}

impl Value {
    /// For a literal, which a report can then name by the source.
    pub fn of_text(text: &str) -> Self {
        Self::Text(crc32fast::hash(text.as_bytes()) as u16)
    }

    /// `None` if the two say too little. Containers of one length may still differ.
    pub fn differs_from(self, other: Self) -> Option<bool> {
        match (self, other) {
            (Self::Unknown, _) | (_, Self::Unknown) => None,
            (Self::KeyedText { key: ours, .. }, Self::KeyedText { key, .. }) if ours != key => None,
            _ if self != other => Some(true),
            (Self::Object | Self::Length(1..), _) => None,
            _ => Some(false),
        }
    }
}

/// What a statement was about to test. It holds for each later run of it too, until the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Values {
    pub at: Line,
    pub named: Vec<(Text, Value)>,
}
