//! Hashes a string so that the ranks of one run can compare it, and no reader can look it up.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use crate::model::Value;

/// A secret that the ranks of a run share. It is never recorded.
#[derive(Clone, Copy)]
pub struct TextKey(pub u128);

impl TextKey {
    fn hash(self, bytes: &[u8]) -> u16 {
        let mut hasher = SipHasher13::new_with_key(&self.0.to_le_bytes());
        hasher.write(bytes);
        hasher.finish() as u16
    }

    /// The value to record for a string.
    pub fn value_of(self, text: &str) -> Value {
        // No string has this byte.
        Value::KeyedText {
            key: self.hash(&[0xff]),
            hash: self.hash(text.as_bytes()),
        }
    }
}
