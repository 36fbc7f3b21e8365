//! What a recording knows of the numbers that a rank trained on. None of it is a tensor's content.

use serde::{Deserialize, Serialize};

use super::{Line, Summary, Text};

/// Who else should hold a parameter. A number stands for a set of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holders {
    /// DDP or a `Replicate` placement says so.
    Declared(u64),
    /// It was put into a model after DDP had wrapped that.
    Added(u64),
    /// It is a DTensor of which each rank has another part.
    Sharded,
    /// DDP was told to ignore it.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TensorRole {
    /// A module's parameter that the optimizer holds.
    Stepped,
    /// One that it does not hold, and that requires a gradient.
    Unstepped,
    /// One that requires no gradient.
    Fixed,
    /// The optimizer holds it, and no module does.
    Loose,
    /// A buffer of floats that a checkpoint holds.
    Buffer,
    UnsavedBuffer,
    /// A buffer of a normalization layer.
    Statistic,
    /// A buffer of integers.
    Counter,
}

impl TensorRole {
    pub fn is_buffer(self) -> bool {
        matches!(
            self,
            Self::Buffer | Self::UnsavedBuffer | Self::Statistic | Self::Counter
        )
    }

    pub fn is_stepped(self) -> bool {
        matches!(self, Self::Stepped | Self::Loose)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub name: Text,
    pub role: TensorRole,
    pub holders: Holders,
    /// It required no gradient when DDP wrapped it, so DDP never reduces one for it.
    pub was_frozen: bool,
    /// The same in each of the rank's rounds that has this tensor.
    pub track: u32,
    /// Stands for its shape.
    pub shape: u32,
    pub elements: u64,
    pub is_matrix: bool,
    pub made_at: Option<Line>,
    pub size: Size,
    /// Its sampled elements are all the same.
    pub is_uniform: bool,
    pub weights: Summary,
    /// It is unknown for one that the optimizer does not hold.
    pub gradient: Option<Summary>,
    /// Those of the weights and the gradient, in a recording that has no summaries.
    pub hashes: Option<(u32, Option<u32>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum When {
    /// Before DDP's forward pass, which overwrites the buffers.
    Forward,
    #[default]
    Step,
    /// The optimizer was freed, or the rank ended.
    End,
    /// The same, and something had written the weights since the last step.
    EditedEnd,
}

/// The weights that an optimizer trains, before one of its steps, and the gradients and settings of
/// that step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Round {
    pub when: When,
    /// How many steps of any optimizer had changed the weights.
    pub step: u32,
    /// The step at which it was taken. Format 2 took a checksum after its step, and not before.
    pub taken_at: u32,
    /// Which of the rank's optimizers it is of. Such a checksum does not say.
    pub optimizer: Option<u32>,
    /// How many steps that optimizer had made.
    pub number: u32,
    /// Its summaries are of all elements, and cannot be compared with those of samples.
    pub is_whole: bool,
    /// How many elements got a gradient.
    pub elements: u64,
    pub settings: Vec<(String, String)>,
    pub tensors: Vec<Fingerprint>,
    /// The line that last gave the optimizer parameters.
    pub filled_at: Option<Line>,
}

impl Round {
    pub fn setting(&self, name: &str) -> Option<&str> {
        let found = self.settings.iter().find(|(own, _)| own == name);
        found.map(|(_, value)| &**value)
    }
}

/// A loss or a gradient that was not finite before any reduction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NotFinite {
    pub step: u32,
    /// How many backward passes came before. Format 2 lacks it, and stopped noting after a while.
    pub backward: Option<u32>,
    /// The parameter whose gradient completed the bucket that held it. `None` for the loss.
    pub parameter: Option<String>,
    pub is_nan: bool,
}

/// The magnitude of the loss in one of the first backward passes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Loss {
    pub step: u32,
    pub backward: u32,
    pub size: f64,
}

/// An activation that a model declared to be the same on some ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Declaration {
    pub at: Line,
    /// How many the rank had made at that line before.
    pub number: u32,
    pub step: u32,
    pub replicas: u64,
    pub summary: Summary,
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
    pub losses: Vec<Loss>,
    pub declarations: Vec<Declaration>,
    pub layouts: Vec<Layout>,
}
