//! Where a call came from, and what for.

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

/// Whether a file that only its path describes is the user's own, and not a library's.
#[expect(
    clippy::case_sensitive_file_extension_comparisons,
    reason = "so is Python"
)]
pub fn is_users_file(path: &str) -> bool {
    const LIBRARY: [&str; 5] = [
        "site-packages",
        "dist-packages",
        "/lib/python",
        "/torch/",
        "/tracediff/_",
    ];
    let is_library = LIBRARY.iter().any(|part| path.contains(part)) || path.starts_with("torch/");
    !is_library && path.ends_with(".py")
}

impl Frame {
    /// For a frame that only a path describes.
    pub fn guessed(file: &str, line: u32, function: &str) -> Self {
        Self {
            file: file.into(),
            line,
            function: function.into(),
            user: is_users_file(file),
        }
    }

    /// For a path that py-spy cut down to its package. Only a script of the user's is sure to stand
    /// outside any.
    pub fn guessed_from_short_path(file: &str, line: u32, function: &str) -> Self {
        const STANDARD: [&str; 10] = [
            "contextlib",
            "functools",
            "queue",
            "runpy",
            "selectors",
            "shutil",
            "socket",
            "ssl",
            "subprocess",
            "threading",
        ];
        let is_library = !file.starts_with('/')
            && (file.contains('/') || STANDARD.contains(&file.trim_end_matches(".py")));
        let frame = Self::guessed(file, line, function);
        Self {
            user: frame.user && !is_library,
            ..frame
        }
    }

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

    /// DeepSpeed's ZeRO reduces whichever gradients have arrived, during the backward pass and just
    /// after it.
    pub fn is_zero_bucket(&self) -> bool {
        self.stack
            .iter()
            .any(|frame| frame.function.ends_with("_ipg_grads") && frame.file.contains("deepspeed"))
    }

    /// The call was made in a thread that Python's `threading` started.
    pub fn is_in_started_thread(&self) -> bool {
        self.stack.last().is_some_and(|frame| {
            &*frame.function == "_bootstrap" && frame.file.ends_with("threading.py")
        })
    }

    /// DDP sends a model's buffers before a forward pass.
    pub fn is_buffer_sync(&self) -> bool {
        self.stack
            .iter()
            .any(|frame| !frame.user && &*frame.function == "_sync_buffers")
    }

    /// The call was made during a module's forward pass.
    pub fn is_in_module(&self) -> bool {
        self.stack
            .iter()
            .any(|frame| !frame.user && &*frame.function == "_call_impl")
    }

    /// DDP, FSDP or DeepSpeed made the call for a model's parameters.
    pub fn is_by_wrapper(&self) -> bool {
        !matches!(self.purpose, None | Some(Purpose::Named { .. })) || self.is_zero_bucket()
    }
}
