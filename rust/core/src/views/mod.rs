//! Other ways to look at an analysed job. They are built when asked for, and change no verdict. All
//! but the tables cross to Python as JSON.

mod arrivals;
pub(crate) mod columns;
mod fingerprints;
mod mesh;
mod perfetto;
mod picture;
mod step_times;
mod syncs;
mod tables;
mod timeline;
mod waiting;

use serde::Serialize;

use crate::evidence::samples;
use crate::model::Rank;
use crate::{Analysis, Error, wording};
pub use columns::{Column, Table};

/// The table of this name. docs/notebooks.md lists them.
pub fn table(analysis: &Analysis, name: &str) -> Option<Table> {
    tables::table(&analysis.job, name)
}

/// What the page draws: one group's collectives around the divergence, and who waits for whom.
pub fn picture(analysis: &Analysis) -> impl Serialize + use<> {
    picture::picture(&analysis.job, &analysis.report)
}

/// The ranks on their mesh, with the chain of waits.
pub fn mesh(analysis: &Analysis) -> impl Serialize + use<> {
    mesh::mesh(&analysis.job, &analysis.report)
}

/// How much of each step each rank waited.
pub fn waiting(analysis: &Analysis) -> impl Serialize + use<> {
    waiting::waiting(&analysis.job)
}

/// A file for Perfetto, with all ranks on one timeline.
pub fn perfetto(analysis: &Analysis) -> String {
    perfetto::timeline(&analysis.job, &analysis.report)
}

/// The ranks side by side. Those in `first` are shown before any others.
pub fn timeline(analysis: &Analysis, first: &[Rank]) -> impl Serialize + use<> {
    timeline::timeline(&analysis.job, first)
}

/// The lines at which the ranks synchronise, and how many optimizer steps each rank made.
pub fn syncs(analysis: &Analysis) -> impl Serialize + use<> {
    (
        syncs::syncs(&analysis.job),
        syncs::optimizer_steps(&analysis.job),
    )
}

/// Where the time of each rank's steps goes.
pub fn step_times(analysis: &Analysis) -> impl Serialize + use<> {
    step_times::step_times(&analysis.job)
}

/// Each pass over a data loader.
pub fn passes(analysis: &Analysis) -> impl Serialize + use<> {
    samples::passes(&analysis.job)
}

/// How a run's communication differs from a baseline's.
pub fn changes(baseline: &Analysis, analysis: &Analysis) -> Result<impl Serialize + use<>, Error> {
    analysis.check_comparable(baseline)?;
    Ok(wording::changes::difference(&baseline.job, &analysis.job))
}
