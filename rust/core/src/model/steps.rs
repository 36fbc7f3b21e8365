//! What `--numbers` recorded of one rank.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Summary;

/// The parts of a step, in their order.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    /// The parameters and buffers as the step begins.
    Weights,
    /// The data that the model is given.
    Inputs,
    /// What each module reads and gives.
    Forward,
    /// What `backward` is called on.
    Loss,
    /// As backward leaves them, once they are reduced.
    Gradients,
    /// The gradients as the optimizer gets them.
    Clipping,
    /// Its settings and its state.
    Optimizer,
    /// What the optimizer adds to each parameter.
    Update,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    Buffer,
    /// It requires a gradient.
    Trained,
    /// The module has no other in it.
    Leaf,
    Eval,
    /// Random numbers were drawn since the row before.
    Draws,
    #[serde(other)]
    Unknown,
}

/// What a row is a summary of. `_record/steps/file.py` explains the fields.
#[derive(Debug, Deserialize)]
pub struct Entry {
    pub stage: Stage,
    pub name: String,
    pub part: String,
    pub shape: Vec<u32>,
    pub placement: Option<(Vec<u32>, Vec<u32>)>,
    pub epsilon: f64,
    pub flags: Vec<Flag>,
    pub group: Option<usize>,
    pub at: Option<(String, u32)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// An index into the rank's entries.
    pub entry: u32,
    pub elements: f32,
    pub summary: Summary,
}

#[derive(Debug, Deserialize)]
pub struct SummarisedStep {
    pub run_id: String,
    pub attempt: u32,
    /// When the rank began its file, in seconds since the epoch.
    pub started: f64,
    pub rank: u32,
    pub world_size: u32,
    pub step: u32,
    /// How many backward passes it had.
    pub passes: u32,
    pub settings: Vec<BTreeMap<String, String>>,
    /// How often the job changed a gradient between backward and the optimizer. `None` if the
    /// gradients were taken as torch began to clip them.
    pub gradient_edits: Option<u32>,
    /// Stands for the state from which the forward pass first drew random numbers.
    pub drew_from: Option<u32>,
    pub autocast_epsilon: f64,
    pub matmul_epsilon: f64,
    /// Those that no earlier step had. The reader moves them to the rank.
    pub entries: Vec<Entry>,
    #[serde(skip)]
    pub rows: Vec<Row>,
}

#[derive(Debug)]
pub struct RankNumbers {
    pub entries: Vec<Entry>,
    /// There is at least one.
    pub steps: Vec<SummarisedStep>,
    /// The file goes on with part of another step.
    pub is_cut: bool,
}
