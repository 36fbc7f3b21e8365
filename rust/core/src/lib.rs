//! Finds the rank, the collective and the line at which a distributed PyTorch job went wrong.
//!
//! ```no_run
//! use tracediff_core::{Options, find_runs, pick, read};
//!
//! let files = read::discover(&["traces/skipped-loss".into()])?;
//! let found = read::read_files(".".as_ref(), &files, read::Depth::Verdict, &read::Progress::default())?;
//! let options = Options::default();
//! let analysis = pick(find_runs(found, &options, "traces/skipped-loss")?, None, &options)?;
//! assert_eq!(analysis.report.findings[0].culprit_ranks, [1]);
//! # Ok::<(), tracediff_core::Error>(())
//! ```
//!
//! docs/architecture.md describes the modules. Each uses only those in the blocks above its own.

mod model;
mod thresholds;

pub mod syntax;

pub mod privacy;

mod error;
pub mod journal;
pub mod report;

mod align;
pub mod read;

mod evidence;
mod runs;
pub mod transport;

pub mod watch;

mod wording;

mod diagnose;

mod analysis;

pub mod views;

pub mod compare;

#[cfg(test)]
mod testing;

pub use analysis::{Analysis, Attempt, Options, find_runs, pick, with_threads};
pub use diagnose::{PAGES, Scope};
pub use error::Error;
pub use model::{
    EXTERNAL_BACKEND, OUTSIDE, Op, Signature, Tensor, Value, is_communication_error, is_users_file,
    split_elements,
};
pub use runs::Run;
pub use wording::phrases::ranges;
pub use wording::{Page, Remedy};
