//! Turns an aligned job into a report. `table.rs` says which rules run, in which order, and when.

mod blame;
mod causes;
mod draft;
mod engine;
mod shared;
mod summary;
mod symptoms;
#[macro_use]
mod table_macro;
mod table;
#[cfg(test)]
mod tests;

use blame::Blame;
use draft::{Describe, Draft};
pub use summary::Scope;
pub use table::{PAGES, against_baseline, diagnose};
