//! What versions 1 and 2 wrote in another way.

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
