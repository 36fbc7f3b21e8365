//! Where a call came from, and what for.

use super::{Role, is_within};

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Shared text: the same file and function names recur in thousands of frames.
pub type Text = Arc<str>;

/// A line of a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Line {
    pub file: Text,
    pub line: u32,
}

impl Line {
    /// Another line of the same file.
    pub fn with_number(&self, line: u32) -> Self {
        Self {
            file: self.file.clone(),
            line,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    pub file: Text,
    pub line: u32,
    pub function: Text,
    /// In the user's own code, not in a library.
    pub user: bool,
}

impl Frame {
    pub fn place(&self) -> Line {
        Line {
            file: self.file.clone(),
            line: self.line,
        }
    }
}

/// The loop variable that a call was made for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LoopKey {
    /// The loop's first line.
    pub at: Line,
    pub variable: String,
    pub value: String,
}

/// The part of a model that a wrapper made a call for. Several DDP models on one group are numbered
/// from 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    DdpBucket {
        index: u32,
        model: u32,
    },
    /// The map that `find_unused_parameters` reduces.
    DdpUsedParameters {
        model: u32,
    },
    FsdpUnit {
        name: String,
    },
    /// A library's own kind of collective, by the name that it gave to `tracediff.collective`.
    Named {
        name: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    /// Innermost first.
    pub stack: Vec<Frame>,
    /// Two calls that both have one must have the same.
    pub purpose: Option<Purpose>,
    pub module: String,
    pub autograd_node: String,
    pub key: Option<LoopKey>,
    /// The caller did not wait for the call. `None` if that is not known.
    pub asynchronous: Option<bool>,
}

impl Site {
    pub fn user_frame(&self) -> Option<&Frame> {
        self.user_frames().next()
    }

    pub fn user_frames(&self) -> impl Iterator<Item = &Frame> {
        self.stack.iter().filter(|frame| frame.user)
    }

    pub fn has_same_user_frames(&self, other: &Site) -> bool {
        self.user_frames().eq(other.user_frames())
    }

    /// Whether some frame of its stack has a role.
    pub fn is_within(&self, role: Role) -> bool {
        is_within(&self.stack, role)
    }

    /// The call was made in a thread that Python's `threading` started.
    pub fn is_in_started_thread(&self) -> bool {
        self.stack
            .last()
            .is_some_and(|frame| frame.is(Role::Threading))
    }

    /// DDP, FSDP or DeepSpeed made the call for a model's parameters.
    pub fn is_by_wrapper(&self) -> bool {
        !matches!(self.purpose, None | Some(Purpose::Named { .. }))
            || self.is_within(Role::ZeroReduction)
    }
}
