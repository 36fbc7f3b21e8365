//! What versions 1 and 2 wrote in another way.

use serde::{Deserialize, Serialize};

use super::numbers::{Holders, Place, Size};
use super::{Purpose, Site};

/// A site whose purpose is a phrase, such as `DDP gradient bucket 0 of model 2`.
pub fn text_site(bytes: &[u8]) -> Option<Site<'_>> {
    let (stack, purpose, module, autograd_node, key) = postcard::from_bytes(bytes).ok()?;
    Some(Site {
        stack,
        purpose: parse_purpose(purpose),
        module,
        autograd_node,
        key,
        asynchronous: None,
    })
}

fn parse_purpose(text: &str) -> Option<Purpose> {
    if let Some(name) = text.strip_prefix("FSDP unit ") {
        return Some(Purpose::FsdpUnit { name: name.into() });
    }
    let (part, model) = text.split_once(" of model ").unwrap_or((text, "1"));
    let model = model.parse().ok()?;
    match part.strip_prefix("DDP gradient bucket ") {
        Some(index) => Some(Purpose::DdpBucket {
            index: index.parse().ok()?,
            model,
        }),
        None => {
            (part == "DDP map of used parameters").then_some(Purpose::DdpUsedParameters { model })
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checksums {
    pub step: u32,
    pub group: String,
    pub parameters: Vec<(String, u32)>,
}

/// It has hashes in place of summaries, and on a GPU four projections of the weights and the gradient.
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
    pub elements: u64,
    pub settings: Vec<(String, String)>,
    pub parameters: Vec<Fingerprint>,
    pub filled_at: Option<Place>,
    #[serde(default)]
    pub origins: Vec<(String, Option<Place>)>,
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
