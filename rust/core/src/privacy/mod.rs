//! Decides what a recording may hold. Each part keeps what a report needs, and drops the rest.

mod message;
mod permissions;
mod source;
mod text_key;
mod words;

pub use message::{Author, Vocabulary, redact_message};
pub use permissions::readers_of;
pub use source::{ACCEPT_COMMENT, redact_source};
pub use text_key::TextKey;
pub use words::{is_plain_name, names_a_secret};
