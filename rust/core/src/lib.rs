//! Finds the rank, the collective and the line at which a distributed PyTorch job went wrong.
//!
//! ```no_run
//! use tracediff_core::{Options, find_runs, pick, read};
//!
//! let files = read::discover(&["traces/skipped-loss".into()])?;
//! let harvest = read::read_files(".".as_ref(), &files, read::Depth::Verdict, &read::Progress::default())?;
//! let options = Options::default();
//! let analysis = pick(find_runs(harvest, &options, "traces/skipped-loss")?, None, &options)?;
//! assert_eq!(analysis.report.findings[0].culprit_ranks, [1]);
//! # Ok::<(), tracediff_core::Error>(())
//! ```

mod align;
mod analysis;
mod diagnose;
mod error;
mod explain;
pub mod journal;
pub mod model;
pub mod read;
pub mod report;
mod runs;
pub mod views;
pub mod watch;
pub mod wire;

pub use analysis::{Analysis, Options, find_runs, pick, with_threads};
pub use error::Error;
