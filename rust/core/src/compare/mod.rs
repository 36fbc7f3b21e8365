//! Compares the numbers of two runs, in any layout. docs/compare.md explains the method.
//!
//! 1. `run` gathers each run's rows by what they are of, and `names` mends names that differ.
//! 2. `layout` puts the ranks' pieces together in the way that best fits the other run.
//! 3. `measure` gives each pair its error, and `tolerance` what rounding explains.
//! 4. `verdict` picks the first difference that matters, and `words` says it.

mod layout;
mod measure;
mod names;
mod report;
mod run;
mod tolerance;
mod verdict;
mod words;

use rayon::prelude::*;

use crate::read::ReadResult;
use crate::views::Table;
use crate::views::columns::{Column, category, column, int};
use measure::StepPair;
pub use report::NumbersReport;
use run::{Keys, Run};

/// What came of comparing two runs.
pub struct Comparison {
    /// The answer.
    pub report: NumbersReport,
    keys: Keys,
    steps: Vec<StepPair>,
}

impl Comparison {
    /// Each side is what was read at `Depth::Numbers`, with the path that the user gave.
    pub fn new(sides: [(ReadResult, String); 2]) -> Self {
        let mut keys = Keys::default();
        let (report, steps) = compare(sides, &mut keys)
            .unwrap_or_else(|reason| (NumbersReport::undecided(reason), Vec::new()));
        Self {
            report,
            keys,
            steps,
        }
    }

    /// A row for each thing that was compared in each step.
    pub fn table(&self) -> Table {
        let rows: Vec<_> = self
            .steps
            .iter()
            .flat_map(|step| step.rows.iter().map(move |row| (step.numbers[0], row)))
            .collect();
        let finite = |value: f64| Some(value).filter(|value| value.is_finite());
        vec![
            ("step", int(&rows, |&(step, _)| Some(step))),
            (
                "stage",
                category(&rows, |(_, row)| self.keys[row.key].stage.into()),
            ),
            (
                "name",
                category(&rows, |(_, row)| words::name(&self.keys[row.key])),
            ),
            ("part", category(&rows, |(_, row)| &self.keys[row.key].part)),
            (
                "norm_before",
                column(Column::Float, &rows, |(_, row)| finite(row.norms[0])),
            ),
            (
                "norm_after",
                column(Column::Float, &rows, |(_, row)| finite(row.norms[1])),
            ),
            (
                "relative_error",
                column(Column::Float, &rows, |(_, row)| finite(row.error)),
            ),
            (
                "tolerance",
                column(Column::Float, &rows, |(_, row)| finite(row.tolerance)),
            ),
            (
                "differs",
                column(Column::Bool, &rows, |(_, row)| {
                    row.is_judged().then(|| row.differs())
                }),
            ),
        ]
    }
}

/// An error is a sentence that says why the runs cannot be compared, and what to do.
fn compare(
    sides: [(ReadResult, String); 2],
    keys: &mut Keys,
) -> Result<(NumbersReport, Vec<StepPair>), String> {
    let [before, after] = sides.map(|(found, path)| Run::newest(found.numbers, &path, keys));
    let mut runs = [before?, after?];
    names::match_by_content(&mut runs, keys);
    let pairs = measure::line_up(&runs, keys)?;
    let mut steps: Vec<StepPair> = pairs
        .par_iter()
        .map(|&numbers| StepPair::measure(&runs, keys, numbers))
        .collect();
    tolerance::set_all(&mut steps, keys);
    Ok((verdict::report(&runs, keys, &steps), steps))
}
