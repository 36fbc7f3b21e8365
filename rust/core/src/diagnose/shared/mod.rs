//! What several rules have in common.

mod absence;
mod advice;
mod deviation;
mod failure;
pub mod mismatch;
mod places;
mod unranked;

use super::Blame;
use crate::model::{InTrace, Job};
use crate::wording::phrases::ranks;

/// The culprits or, in a tie, all the ranks involved.
pub fn subject(job: &Job, blame: &Blame<impl InTrace>) -> String {
    ranks(job, blame.named())
}
