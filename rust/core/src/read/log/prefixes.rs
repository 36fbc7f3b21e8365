//! Learns what a logger, a container or a CI service puts before each line, from the frames of the
//! tracebacks that stand behind it.

use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::Regex;

use super::fact::Who;
use crate::model::plausible_rank;

const MOST_PREFIXES: usize = 16;
const MOST_TRIED: usize = 64;
const LONGEST_PREFIX: usize = 300;
/// A frame's line, the line of code under it, and one more.
const LINES_OF_A_PREFIX: usize = 3;

macro_rules! pattern {
    ($name:ident, $text:literal) => {
        static $name: LazyLock<Regex> =
            LazyLock::new(|| Regex::new($text).expect("the pattern is valid"));
    };
}
pub(super) use pattern;

pattern!(
    FRAME,
    r#"^(.*?\S.*?)(?:  File "[^"]+", line [0-9]+|  what\(\): )"#
);
// What changes from line to line: a number, with the spaces that pad it, or the name of a month.
pattern!(
    VARYING,
    r" *[0-9]+|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b"
);
pattern!(
    TIME,
    r"(?:[0-9]{2,4}[-/]){1,2}[0-9]{2}|[EWIF][0-9]{3,4} |[0-9]+(?::[0-9]{2}){1,2}(?:[.,:][0-9]+)?|[0-9]+\.[0-9]+|^ *[0-9]+"
);
pattern!(HARMLESS, r"\b(?:[WIV][0-9]{3,4} |WARN|INFO|DEBUG)");
pattern!(
    LOGGER,
    r"\b(?:[WIVE][0-9]{3,4} |WARN|INFO|DEBUG|ERROR|CRITICAL)"
);
pattern!(
    RANK_TAG,
    r"(?i)(?:\b|_)(local[_ ]?rank|node[_ ]?rank|rank|[tdp]p)[ _:=]{0,2}([0-9]+)\b"
);

/// Whether a line came through a logger, which means that the code had caught what it shows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Level {
    #[default]
    Unlogged,
    Error,
    /// A warning or less.
    Harmless,
}

pub fn level(prefix: &str) -> Level {
    match (LOGGER.is_match(prefix), HARMLESS.is_match(prefix)) {
        (_, true) => Level::Harmless,
        (true, _) => Level::Error,
        _ => Level::Unlogged,
    }
}

/// The rank that a prefix names. A place on one axis of a mesh is the rank only if there is no other,
/// and never that among replicas, each of which may have many ranks.
pub fn named_in(prefix: &str) -> Who {
    let tags: Vec<(String, u32)> = RANK_TAG
        .captures_iter(prefix)
        .filter_map(|found| {
            Some((
                found[1].to_ascii_lowercase(),
                plausible_rank(found[2].parse().ok()?)?,
            ))
        })
        .collect();
    let with = |is_wanted: fn(&str) -> bool| match tags
        .iter()
        .filter(|(name, _)| is_wanted(name))
        .collect::<Vec<_>>()[..]
    {
        [&(_, only)] => Some(only),
        _ => None,
    };
    Who {
        rank: with(|name| name == "rank")
            .or(with(|name| name.len() == 2).and(with(|name| name.len() == 2 && name != "dp"))),
        local_rank: with(|name| name.starts_with("local")),
        ..Who::default()
    }
}

/// Equal for the lines of one process.
pub fn speaker(prefix: &str) -> u32 {
    crc32fast::hash(TIME.replace_all(prefix, "").as_bytes())
}

#[derive(Default)]
pub struct Prefixes(Vec<Regex>);

impl Prefixes {
    /// `texts` have lost the prefixes that are known already.
    pub fn learn<'a>(texts: &(impl Iterator<Item = &'a str> + Clone)) -> Self {
        let mut shapes: IndexSet<String> = IndexSet::new();
        for text in texts
            .clone()
            .filter(|text| text.contains("  File \"") || text.contains("what()"))
        {
            if let Some(found) = FRAME
                .captures(text)
                .filter(|found| found[1].len() <= LONGEST_PREFIX && shapes.len() < MOST_TRIED)
            {
                // torchrun indents the tracebacks in its summary, so only one space is the prefix's own.
                let parts: Vec<String> = VARYING
                    .split(found[1].trim_end())
                    .map(regex::escape)
                    .collect();
                shapes.insert(format!(
                    "^{}(?:[ \t]|$)?",
                    parts.join("(?: *[0-9]+|[A-Z][a-z]{2})")
                ));
            }
        }
        shapes.sort_by(|a, b| b.len().cmp(&a.len()));
        let repeats = |shape: &Regex| {
            texts
                .clone()
                .filter(|text| shape.is_match(text))
                .nth(LINES_OF_A_PREFIX - 1)
                .is_some()
        };
        let patterns = shapes.iter().filter_map(|shape| Regex::new(shape).ok());
        Self(patterns.filter(repeats).take(MOST_PREFIXES).collect())
    }

    /// The prefix, which may be empty, and the rest.
    pub fn split<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        text.split_at(
            self.0
                .iter()
                .find_map(|shape| shape.find(text))
                .map_or(0, |found| found.end()),
        )
    }
}
