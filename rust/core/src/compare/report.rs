//! The JSON of `diff --numbers`, from which docs/diff.schema.json is generated.

use serde::Serialize;

use crate::model::Stage;

/// How the numbers of two runs compare.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct NumbersReport {
    /// Keys may be added within one version.
    pub schema_version: u32,
    /// Whether they differ by more than rounding. It is null if that cannot be told.
    pub differ: Option<bool>,
    /// The answer in one sentence. If `differ` is null, it says why and what to do.
    pub summary: String,
    /// Set if `differ` is true.
    pub first_difference: Option<Difference>,
    /// The steps of BEFORE that were compared.
    pub steps: Vec<u32>,
    /// Each stage of the step that first differs, up to the difference, or else of the first step.
    pub stages: Vec<StageResult>,
    /// What could not be compared, in words. The answer says nothing of it.
    pub not_compared: Vec<String>,
}

/// Where two runs first differ by more than rounding.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Difference {
    /// BEFORE's optimizer step, from 0.
    pub step: u32,
    /// The first part of that step to differ.
    pub stage: Stage,
    /// Modules or parameters, in the order in which the step computes them. There are at most 32.
    pub names: Vec<String>,
    /// AFTER over BEFORE, if one factor explains the difference.
    pub ratio: Option<f64>,
    /// The distance as a share of the size, for the first name.
    pub relative_error: Option<f64>,
    /// The share that rounding explains.
    pub tolerance: Option<f64>,
    /// What differs, in one sentence.
    pub text: String,
    /// A file of AFTER's, as it was recorded.
    pub file: Option<String>,
    /// The line that calls the module, `backward` or the optimizer.
    pub line: Option<u32>,
}

/// One stage of one step.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct StageResult {
    /// Which it is.
    pub stage: Stage,
    /// It is null if nothing of it could be compared.
    pub differ: Option<bool>,
    /// What was compared, and how close it was.
    pub text: String,
}

impl NumbersReport {
    pub(super) fn undecided(summary: String) -> Self {
        Self {
            schema_version: 1,
            differ: None,
            summary,
            first_difference: None,
            steps: Vec::new(),
            stages: Vec::new(),
            not_compared: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_published_schema_is_current() {
        let settings = schemars::generate::SchemaSettings::draft2020_12().for_serialize();
        let schema = settings
            .into_generator()
            .into_root_schema_for::<super::NumbersReport>();
        let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        expect_test::expect_file![concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../docs/diff.schema.json"
        )]
        .assert_eq(&text);
    }
}
