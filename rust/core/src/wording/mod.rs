//! Puts typed evidence into words that rules and views share. It decides nothing, and no code reads
//! these words back.

pub mod calls;
pub mod changes;
pub mod control_flow;
pub mod libraries;
pub mod lines;
pub mod logs;
pub mod mesh;
pub mod numbers;
mod page;
pub mod phrases;
pub mod sides;
pub mod values;

pub use page::{Page, Remedy};
