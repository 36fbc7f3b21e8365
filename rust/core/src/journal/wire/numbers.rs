//! The facts about numbers. `model::numbers` explains their fields.

use serde::{Deserialize, Serialize};

/// The id of a file, and a line of it.
pub type Place = (u32, u32);

#[derive(Debug, Serialize, Deserialize)]
pub struct Checksums {
    pub step: u32,
    pub group: String,
    pub parameters: Vec<(String, u32)>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holders {
    Declared,
    Frozen,
    Added,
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

/// It is written as a list.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub name: String,
    pub holders: Holders,
    pub replicas: u64,
    pub weights: u32,
    pub size: Size,
    pub gradient: Option<u32>,
    #[serde(default)]
    pub is_empty_table: bool,
    #[serde(default)]
    pub sketches: Option<[[f64; 4]; 2]>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Round {
    pub step: u32,
    pub optimizer: u32,
    pub number: u32,
    pub began: Option<u64>,
    pub elements: u64,
    pub settings: Vec<(String, String)>,
    pub parameters: Vec<Fingerprint>,
    pub filled_at: Option<Place>,
    #[serde(default)]
    pub origins: Vec<(String, Option<Place>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NotFinite {
    pub step: u32,
    pub parameter: Option<String>,
    pub is_nan: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Declaration {
    pub at: Place,
    pub number: u32,
    pub step: u32,
    pub replicas: u64,
    pub hash: u32,
    pub sketch: Option<[f64; 4]>,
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
