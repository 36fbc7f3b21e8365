//! Facts about an aligned job: how each rank ended, which paths the ranks took, and which side did
//! something new. Nothing here blames a rank, writes prose or knows a file format.

mod aligned_job;
pub mod backward;
pub mod baseline;
pub mod chain;
pub mod changes;
pub mod counterparts;
pub mod drift;
mod history;
mod lines;
pub mod mesh;
pub mod not_finite;
mod outcome;
pub mod pace;
pub mod parallelism;
pub mod process_count;
pub mod rank_state;
pub mod replicas;
pub mod samples;
pub mod sequences;
pub mod shift;
mod source_code;
pub mod timeouts;
pub mod unawaited;

pub use aligned_job::{AlignedJob, GroupRole, RunFacts};
pub use history::{SharedHistory, largest_first};
pub use outcome::Outcome;
