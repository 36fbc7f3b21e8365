//! What a recording knows of the numbers that a rank trained on. None of it is a tensor's content.

use serde::{Deserialize, Serialize};

use super::{Line, Text};

/// Who else should hold a parameter. A number stands for a set of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holders {
    /// DDP or a `Replicate` placement says so.
    Declared(u64),
    /// It was put into a model after DDP had wrapped that.
    Added(u64),
    /// It is a shard, or DDP was told to ignore it.
    Excluded,
    Unknown,
}

/// The size of a tensor's largest element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Size {
    PowerOfTwo(i32),
    Infinite,
    Nan,
    Unknown,
}

/// A few random projections of a tensor on a GPU, whose kernels may add in any order. Unlike a hash,
/// it shows how much two tensors differ.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sketch(pub [f64; 4]);

impl Sketch {
    /// An estimate of the distance between the tensors, as a share of their size.
    pub fn relative_distance(self, other: Self) -> f64 {
        let norm = |values: [f64; 4]| values.into_iter().fold(0.0, f64::hypot);
        let difference = std::array::from_fn(|index| self.0[index] - other.0[index]);
        norm(difference) / norm(self.0).max(norm(other.0)).max(f64::MIN_POSITIVE)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub name: Text,
    pub holders: Holders,
    /// It required no gradient when DDP wrapped it, so DDP never reduces one for it.
    pub was_frozen: bool,
    pub weights: u32,
    pub size: Size,
    pub gradient: Option<u32>,
    /// It has rows, and its largest element is zero.
    pub is_empty_table: bool,
    /// Of its weights and of its gradient, where each rank's GPU computes that gradient itself.
    pub sketches: Option<[Sketch; 2]>,
}

/// An optimizer's weights before one of its steps, and the gradients and settings of that step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Round {
    /// How many steps of any optimizer had changed the weights.
    pub step: u32,
    /// The step at which it was taken. A checksum is taken after its step, and not before.
    pub taken_at: u32,
    /// Which of the rank's optimizers it is of. A checksum does not say.
    pub optimizer: Option<u32>,
    /// How many steps that optimizer had made.
    pub number: u32,
    /// Stands for the weights before its first step.
    pub began: Option<u64>,
    /// How many elements got a gradient.
    pub elements: u64,
    pub settings: Vec<(String, String)>,
    /// In the same order on every rank.
    pub parameters: Vec<Fingerprint>,
    /// The line that last gave the optimizer parameters.
    pub filled_at: Option<Line>,
    /// The lines that made the first few parameters which no DDP knows.
    pub origins: Vec<(String, Line)>,
}

/// A loss or a gradient that was not finite before any reduction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NotFinite {
    pub step: u32,
    /// `None` for the loss.
    pub parameter: Option<String>,
    pub is_nan: bool,
}

/// An activation that a model declared to be the same on some ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Declaration {
    pub at: Line,
    /// How many the rank had made at that line before.
    pub number: u32,
    pub step: u32,
    pub replicas: u64,
    pub hash: u32,
    pub sketch: Option<Sketch>,
}

/// The order of a DDP model's parameters, or of its buffers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub model: String,
    pub replicas: u64,
    pub are_buffers: bool,
    /// Hashes of the names as they come, and sorted.
    pub order: u64,
    pub names: u64,
    /// The first few, each with the line that registered it or else wrapped the model.
    pub first: Vec<(String, Option<Line>)>,
}

/// Hashes of what a `DistributedSampler` shuffled by, and the line that made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shuffle {
    pub seed: u64,
    pub epoch: u64,
    pub at: Option<Line>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Numbers {
    pub rounds: Vec<Round>,
    pub not_finite: Vec<NotFinite>,
    pub declarations: Vec<Declaration>,
    pub layouts: Vec<Layout>,
}
