//! The facts about numbers. `model::numbers` explains their fields.

use serde::{Deserialize, Serialize};

/// The id of a file, and a line of it.
pub type Place = (u32, u32);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holders {
    Declared,
    Frozen,
    Added,
    Sharded,
    Excluded,
    Plain,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    PowerOfTwo(i32),
    Infinite,
    Nan,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Stepped,
    Unstepped,
    Fixed,
    Loose,
    Buffer,
    UnsavedBuffer,
    Statistic,
    Counter,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum When {
    Forward,
    Step,
    End,
    EditedEnd,
}

/// It is written as a list.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub name: String,
    pub role: Role,
    pub holders: Holders,
    pub replicas: u64,
    pub track: u32,
    pub shape: Vec<u64>,
    pub made_at: Option<Place>,
    pub size: Size,
    pub is_uniform: bool,
    pub weights: Vec<f64>,
    pub gradient: Option<Vec<f64>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub when: When,
    pub step: u32,
    pub optimizer: u32,
    pub number: u32,
    pub is_whole: bool,
    #[serde(default)]
    pub elements: u64,
    #[serde(default)]
    pub settings: Vec<(String, String)>,
    pub filled_at: Option<Place>,
    pub tensors: Vec<Fingerprint>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NotFinite {
    pub step: u32,
    pub backward: Option<u32>,
    pub parameter: Option<String>,
    pub is_nan: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Declaration {
    pub at: Place,
    pub number: u32,
    pub step: u32,
    pub replicas: u64,
    pub summary: Vec<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    pub model: String,
    pub replicas: u64,
    pub are_buffers: bool,
    pub order: u64,
    pub names: u64,
    pub first: Vec<(String, Option<Place>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Shuffle {
    pub pass_id: u32,
    pub seed: u64,
    pub epoch: u64,
    pub at: Option<Place>,
}
